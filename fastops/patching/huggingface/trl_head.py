"""TRL's trainers score tokens with a head of their own. For a patched model, that becomes ours.

Every private name of TRL's that we use is here. Its head is looked up in a module at each call, so a router goes there.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.fallback import say_once
from fastops.nn.fusable import is_plain
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import autocast_dtype
from fastops.ops.core.torch_internals import not_traced
from fastops.ops.loss import log_prob_kernels as columns
from fastops.ops.loss.linear_log_probs import token_statistics
from fastops.patching import swap
from fastops.patching.gate import transformation
from fastops.patching.proof import Proof

_NO_TOKEN = -100


def _layer(layer: Sequence[Any], classes: int | None) -> tuple[Tensor, Tensor, Any]:
    """TRL multiplies in the input's dtype, or in autocast's."""
    hidden, weight, bias = layer
    if classes is not None and classes != weight.shape[0]:
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    if autocast_dtype(hidden) is None:
        weight, bias = to_dtype(weight, hidden.dtype), None if bias is None else to_dtype(bias, hidden.dtype)
    return hidden, weight, bias


def _log_probs(*arguments: Any) -> tuple[Tensor | None, ...]:
    *layer, targets, temperature, _, softcap, scale, outputs, _, _, classes = arguments
    hidden, weight, bias = _layer(layer, classes)
    log_probs, entropy, others = token_statistics(
        hidden, weight, targets, bias, temperature, scale, softcap, _NO_TOKEN, None
    )
    results = {
        "entropy": entropy,
        "log_sum_sq_probs": others[:, columns.LOG_SUM_SQUARES],
        "mean_logits": others[:, columns.MEAN_LOGIT],
        "is_top1": others[:, columns.IS_TOP1] > 0 if "is_top1" in outputs else None,
    }
    return log_probs, *[result if name in outputs else None for name, result in results.items()], None


def _log_probs_obstacle(*arguments: Any) -> str | None:
    if len(arguments) != 12:
        return "it was called with other arguments than we know"
    if arguments[9] is not None or arguments[10] is not None:
        return "it was given support_ids or score_ids"
    return None if arguments[7] > 0 else "its logits have no positive scale"


def _divergence(*arguments: Any) -> tuple[Tensor, Tensor]:
    beta, temperature, scale, softcap, teacher_scale, teacher_softcap, classes = arguments[6:]
    hidden, weight, bias = _layer(arguments[:3], classes)
    teacher = _layer([None if tensor is None else tensor.detach() for tensor in arguments[3:6]], classes)
    return F.linear_divergence(
        *(hidden, weight, teacher[0], teacher[1]),
        linear_bias=bias,
        teacher_bias=teacher[2],
        beta=beta,
        temperature=temperature,
        logit_scale=scale,
        softcap=softcap,
        teacher_logit_scale=teacher_scale,
        teacher_softcap=teacher_softcap,
        return_entropy=True,
    )


def _divergence_obstacle(*arguments: Any) -> str | None:
    if len(arguments) != 13:
        return "it was called with other arguments than we know"
    if not (is_plain(arguments[3]) and is_plain(arguments[4])) or arguments[3].device != arguments[0].device:
        return "its teacher's tensors are not plain ones on the same device"
    return None if min(arguments[8], arguments[10]) > 0 else "its logits have no positive scale"


def _owner_of(weight: Tensor) -> nn.Module | None:
    """The patched model whose output layer this is. Under FSDP2 it is a gathered copy, and only its shape tells."""
    for rule, models in list(swap.patched.items()):
        for model in list(models) if rule.wrappers else ():
            own = getattr(model.get_output_embeddings(), "weight", None)  # type: ignore[operator]
            if own is weight:
                return model
            if hasattr(own, "device_mesh") and own.shape == weight.shape and not isinstance(weight, nn.Parameter):  # type: ignore[union-attr]
                return model
    return None


class _Router:
    """Stands for one of TRL's autograd functions, which still serves every model that is not patched."""

    def __init__(self, stock: Any, ours: Callable[..., Any], obstacle: Callable[..., str | None]) -> None:
        self.stock, self._ours, self._obstacle = stock, ours, obstacle
        self._proofs = proofs_of(stock)
        self._is_known = all(proof.is_known_as(name) for name, proof in self._proofs.items())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def _why_not(self, arguments: tuple[Any, ...]) -> str | None:
        if not self._is_known or not all(proof.holds() for proof in self._proofs.values()):
            return "that is not the code that we know"
        hidden, weight = arguments[:2]
        if not (is_plain(hidden) and is_plain(weight)) or hasattr(weight, "ds_id") or hidden.dtype == torch.float64:
            return "its weight is sharded, quantised or float64"
        return transformation() or self._obstacle(*arguments)

    def apply(self, *arguments: Any) -> Any:
        model = _owner_of(arguments[1])
        if model is None:
            return self.stock.apply(*arguments)
        if reason := self._why_not(arguments):
            say_once(model, "runs TRL's own head", reason)
            return self.stock.apply(*arguments)
        return self._ours(*arguments)


HOOKS = {
    ("trl.trainer.utils", "_ChunkedLogProbFunction"): (_log_probs, _log_probs_obstacle),
    ("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction"): (_divergence, _divergence_obstacle),
}


def proofs_of(function: Any) -> dict[str, Proof]:
    """Its forward has its whole interface, and its backward which results have gradients."""
    name = f"{function.__module__}.{function.__qualname__}"
    return {f"{name}.{method}": Proof(getattr(function, method, None), function) for method in ("forward", "backward")}


@not_traced
def route() -> None:
    """For the modules of TRL that have been imported by now."""
    for (home, name), ours in HOOKS.items():
        found = getattr(sys.modules.get(home), name, None)
        if isinstance(found, type):
            setattr(sys.modules[home], name, _Router(found, *ours))


def enter(model: nn.Module, whole: nn.Module) -> None:
    """TRL imports its trainers on first use, and a model without our attention would not look again."""
    if "trl" in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module("trl.trainer.utils")
    route()
