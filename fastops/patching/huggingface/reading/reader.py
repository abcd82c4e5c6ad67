"""Keeps what has been read of each class, and finds the reading that holds for a module as it is now."""

import re
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from fastops.nn.fallback import PATCH
from fastops.patching.catalog import rule_for
from fastops.patching.gate import gate_for
from fastops.patching.huggingface.reading.probe import Unreadable, require
from fastops.patching.huggingface.reading.stand_in import Guard, Subject, holds
from fastops.patching.stock import Stock, unsharded

_Form = TypeVar("_Form")

# The batches and lengths of two runs. What a forward takes from its input's size shows as a difference between them.
SIZES = ((2, 3), (3, 5))
_MOST_READINGS = 64
# They answer by a state that no guard sees.
_AMBIENT = re.compile(r"is_(grad|autocast|inference)|get_autocast|^(random|os|time)\b|getenv|environ")


class Reading(NamedTuple):
    guards: tuple[Guard, ...]
    form: Any
    failure: str | None


def stock_for(module: nn.Module) -> Stock:
    """Before patch too."""
    patch, cls = module.__dict__.get(PATCH), unsharded(type(module))
    return (patch.gate if patch else gate_for(cls, rule_for(cls))).stock  # type: ignore[arg-type]


class Reader(Generic[_Form]):
    """`read(subject)` gives the form, or raises Unreadable. For what is not a module's rule, use only `reading`."""

    def __init__(
        self, what: str, read: Callable[[Subject], _Form], stock_of: Callable[[Any], Stock] = stock_for
    ) -> None:
        self.what, self._read, self._stock_of = what, read, stock_of

    def reading(self, module: nn.Module) -> Reading:
        stock = self._stock_of(module)
        for reading in stock.readings:
            if holds(reading.guards, module):
                return reading
        if torch.compiler.is_compiling():
            return Reading((), None, "its settings have changed since it last ran uncompiled")
        # A compiled model cannot be read, so the other mode is read in advance.
        now, other = [self._run(module, stock, training) for training in (module.training, not module.training)]
        stock.readings = [*stock.readings[-_MOST_READINGS:], now, *[other] * (other.guards != now.guards)]
        return now

    def _run(self, module: nn.Module, stock: Stock, training: bool) -> Reading:
        for hides_index in (True, False):
            subject, form, failure = Subject(module, stock.core, training, hides_index), None, None
            try:
                require(stock.proof.has_source, "its source cannot be found")
                require(not any(map(_AMBIENT.search, stock.proof.all_names)), "it asks for a global setting")
                with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
                    form = self._read(subject)
            except Exception as error:  # Probes cannot do all that tensors can.
                cause = error if isinstance(error, Unreadable) else f"it raises {type(error).__name__} on probes"
                failure = f"it is no {self.what} that we know: {cause}"
            if failure is None or "layer_idx" not in stock.proof.all_names:
                break
        return Reading(tuple(subject.guards.values()), form, failure)

    def __call__(self, module: nn.Module) -> _Form:
        """Once `obstacle` has found none, as the gate asks before each call."""
        patch = module.__dict__.get(PATCH)
        return self.reading(module).form if patch is None or torch.compiler.is_compiling() else patch.form

    def obstacle(self, module: nn.Module) -> str | None:
        _, form, failure = self.reading(module)
        patch = module.__dict__.get(PATCH)
        if patch is not None and failure is None and not torch.compiler.is_compiling():
            patch.form = form
        return failure

    def knows(self, module: nn.Module) -> bool:
        return self.obstacle(module) is None


def agreed(forms: list[_Form]) -> _Form:
    require(all(form == forms[0] for form in forms), "what it does depends on its arguments")
    return forms[0]
