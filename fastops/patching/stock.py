"""The forward that a class has of its own: whether it is known, and how to put another inside its decorators."""

import functools
import inspect
from fnmatch import fnmatchcase
from types import CellType, FunctionType
from typing import Any

from torch import nn

from fastops.patching.proof import Proof, name_of
from fastops.patching.rule import Forward, qualified_name


class Stock:
    """`core` is the forward without the decorators that are named. Any other is then taken for the forward."""

    def __init__(
        self,
        cls: type[nn.Module],
        decorators: tuple[str, ...],
        *,
        is_trusted: bool = False,
        known_as: str | None = None,
    ) -> None:
        self.cls, self.name = cls, known_as or qualified_name(unsharded(cls))
        self.readings: list[Any] = []  # what this code was found to compute, under each of its modules' settings
        self.forward = self.core = cls.forward
        self._decorators: list[Any] = []
        while hasattr(self.core, "__wrapped__") and any(fnmatchcase(name_of(self.core), d) for d in decorators):
            self._decorators.append(self.core)
            self.core = self.core.__wrapped__
        self.proof = Proof(self.core, cls)
        self.is_known = is_trusted or self.proof.is_known_as(self.name)
        _, *parameters = inspect.signature(self.core).parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def why_not_run_by(self, module: nn.Module) -> str | None:
        """Why the module's class, or the instance, may now do something that the rule was not written for."""
        if not self.is_known:
            return "its forward, or a function that this calls, is not the code that the rule was written for"
        if not self.proof.holds():
            return "its class's forward, or a function that this calls, has been replaced"
        for name in self.proof.methods:
            if name in module.__dict__:
                return f"something else has replaced its {name}"
        return None

    def decorated(self, core: Forward) -> Forward:
        """Copies of the decorators around `core`, so that we need not repeat what they do, such as checkpointing."""
        function: Any = functools.update_wrapper(core, self.core, assigned=("__name__",), updated=())
        for decorator in reversed(self._decorators):
            cells = [
                CellType(function) if _holds(cell, decorator.__wrapped__) else cell for cell in decorator.__closure__
            ]
            copy = FunctionType(decorator.__code__, decorator.__globals__, None, decorator.__defaults__, tuple(cells))
            copy.__kwdefaults__ = decorator.__kwdefaults__
            function = functools.update_wrapper(copy, function)
        return function


def _holds(cell: CellType, function: Forward) -> bool:
    return cell != CellType() and cell.cell_contents is function


def unsharded(cls: Any) -> type[nn.Module]:
    """FSDP2 gives a module a class that adds only its own methods."""
    bases = cls.__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else cls
