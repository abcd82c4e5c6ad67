"""The rule for a model with an output layer and a loss. Its own forward runs, on logits that are not computed."""

import dis
import inspect
import itertools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from fastops import nn
from fastops.nn.fallback import say_once
from fastops.nn.fusable import is_plain, unusual_weights, why_hooked, why_not_fused
from fastops.nn.tied import Tie, tied_weight
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.gradients import adds_own_gradients
from fastops.ops.core.torch_internals import is_managed_by_fsdp, not_traced
from fastops.patching.gate import stock_of
from fastops.patching.huggingface import adapters
from fastops.patching.huggingface.internals import loss_function_of
from fastops.patching.huggingface.late_logits import SkippedLogits, late_logits
from fastops.patching.huggingface.linears import product_dtype, weights_of
from fastops.patching.huggingface.logits import Logits, Uses
from fastops.patching.huggingface.masks import is_capturing
from fastops.patching.proof import name_of
from fastops.patching.rule import Forward

Path = tuple[str, ...]
_DEEPEST = 3  # BERT's is cls.predictions.decoder.


class _Detour:
    """A module, in which the way to the output layer leads to `Logits`. The module itself is not touched."""

    def __init__(self, module: Any, path: Path, uses: Uses) -> None:
        self._module, self._path, self._uses = module, path, uses

    def __getattr__(self, name: str) -> Any:
        if name == "loss_function" and isinstance(self._module, PreTrainedModel):
            return loss_function_of(self._module)
        found = getattr(self._module, name)
        return _Detour(found, self._path[1:], self._uses) if self._path and name == self._path[0] else found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._path:
            return type(self._module).forward(self, *args, **kwargs)
        if len(args) != 1 or kwargs or not is_plain(args[0]):
            return self._module(*args, **kwargs)
        weights = weights_of(adapters.active_copy(self._module))
        hidden = to_dtype(args[0], product_dtype(args[0], weights))
        return Logits(hidden, tied_weight(weights.weight), weights.bias, hidden.dtype, uses=self._uses)


def _path_to(head: Any, owner: Any, depth: int = _DEEPEST) -> Path | None:
    for name, module in owner._modules.items():
        if module is head:
            return (name,)
    for name, module in reversed(list(owner._modules.items())) if depth > 1 else ():
        if module is not None and (rest := _path_to(head, module, depth - 1)):
            return (name, *rest)
    return None


def _may_take_detour(cls: Any) -> bool:
    """`super()` needs the module itself, and a setting must reach it."""
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    if code is None or "super" in code.co_names:
        return False
    steps = itertools.pairwise(dis.get_instructions(code))
    return not any(step.opname == "STORE_ATTR" and "self" in str(last.argval) for last, step in steps)


@not_traced
def _has_stock_loss() -> bool:
    """A wrapper of it would be applied twice."""
    return name_of(torch.nn.functional.cross_entropy) == "torch.nn.functional.cross_entropy"


def has_output_layer(model: Any) -> bool:
    head = model.get_output_embeddings()
    return isinstance(head, torch.nn.Module) and _path_to(head, model) is not None


def first_obstacle(model: Any) -> str | None:
    head, owners = adapters.active_copy(model.get_output_embeddings()), _owners(model)
    if type(head) not in (torch.nn.Linear, nn.Linear) or unusual_weights(head, allow_dtensors=True):
        return "its output layer is wrapped or quantised, so the loss cannot be fused"
    if not all(_may_take_detour(type(owner)) for owner in owners):
        return "its forward calls that of its base class, or sets an attribute"
    return None


def _owners(model: Any) -> list[Any]:
    """The model, and the modules between it and its output layer."""
    owners = [model]
    for name in (_path_to(model.get_output_embeddings(), model) or ("",))[:-1]:
        owners.append(owners[-1]._modules[name])
    return owners


def parts(model: Any) -> str | None:
    head = model.get_output_embeddings()
    for owner in _owners(model)[1:]:
        if reason := why_hooked(owner) or ("it has another forward" if "forward" in owner.__dict__ else None):
            return f"of its {type(owner).__name__}: {reason}"
    active = adapters.active_copy(head)
    if reason := why_not_fused(
        model, [(head, adapters.MODULES_TO_SAVE)] * (active is not head) + [(active, nn.Linear)]
    ):
        return reason
    return None if _has_stock_loss() else "something else has replaced torch's cross_entropy"


def _may_be_late(model: Any, head: Any, labels: Tensor) -> bool:
    """A graph gives only what it computed, and FSDP frees the weight."""
    if torch.compiler.is_compiling() or is_capturing(labels.device):
        return False
    return not is_managed_by_fsdp(head) or (model.training and torch.is_grad_enabled())


def language_model(self: Any, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
    stock, head = stock_of(self), self.get_output_embeddings()
    labels = kwargs.get("labels", dict(zip(stock.defaults, args, strict=False)).get("labels"))
    if not isinstance(labels, Tensor) or return_logits:
        return stock.core(self, *args, **kwargs)
    is_late = return_logits is None and _may_be_late(self, head, labels)
    if not (is_late or self.training or return_logits is False):
        return stock.core(self, *args, **kwargs)

    uses, may_tie = Uses(), adds_own_gradients() and not is_managed_by_fsdp(head)
    with Tie(adapters.active_copy(head).weight) if may_tie else nullcontext():
        output = stock.core(_Detour(self, _path_to(head, self) or (), uses), *args, **kwargs)
    if uses.is_computed:
        say_once(self, "computes its logits", "its loss is no plain cross-entropy of them")
    values = list(output.values()) if isinstance(output, ModelOutput) else list(output)
    for place, logits in enumerate(values):
        if not isinstance(logits, Logits):
            continue
        if uses.is_computed:
            values[place] = logits.tensor()
        elif is_late:
            values[place] = late_logits(logits, values[0])
        else:  # An exported program returns only tensors.
            values[place] = None if torch.compiler.is_exporting() else SkippedLogits()
    return (
        type(output)(**dict(zip(output.keys(), values, strict=True)))
        if isinstance(output, ModelOutput)
        else tuple(values)
    )


def hand_back(stock: Forward, model: Any, /, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
    return stock(model, *args, **kwargs)
