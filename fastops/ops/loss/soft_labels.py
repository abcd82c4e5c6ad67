"""Cross-entropy against class probabilities: a loss for each row."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.dtypes import accumulator, widen
from fastops.ops.core.layout import empty_if
from fastops.ops.core.registry import kernel

_SCHEMA = "Tensor logits, Tensor target, Tensor? weight, float smoothing, float softcap, float z_loss"


def _terms(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, softcap: float
) -> tuple[Tensor, Tensor]:
    """The capped logits, and what multiplies each log-probability."""
    mass = widen(target) * (1 - smoothing) + smoothing / max(logits.shape[1], 1)
    z = softcap * torch.tanh(widen(logits) / softcap) if softcap else widen(logits)
    return z, mass if weight is None else mass * weight


@kernel("loss", f"({_SCHEMA}) -> Tensor")
def soft_label_losses(*args: Any) -> Tensor:
    (z, mass), z_loss = _terms(*args[:-1]), args[-1]
    return (z_loss * z.logsumexp(1) ** 2 if z_loss else 0) - (mass * z.log_softmax(1)).sum(1)


@kernel("loss", f"(Tensor grad, {_SCHEMA}, bool needs_logits, bool needs_target) -> (Tensor, Tensor)")
def soft_label_losses_backward(grad: Tensor, logits: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    weight, smoothing, softcap, z_loss, *_ = rest
    (z, mass), scale = _terms(logits, target, weight, smoothing, softcap), grad[:, None]
    by_z = z.softmax(1) * (mass.sum(1, keepdim=True) + 2 * z_loss * z.logsumexp(1, keepdim=True)) - mass
    by_logits = by_z * (1 - (z / softcap) ** 2) if softcap else by_z
    return by_logits * scale, (smoothing - 1) * z.log_softmax(1) * scale * (1 if weight is None else weight)


soft_label_losses.outputs(lambda logits, *_: logits.new_empty(logits.shape[:1], dtype=accumulator(logits.dtype)))
soft_label_losses_backward.outputs(
    lambda grad, logits, target, *rest: (
        empty_if(rest[-2], logits, logits.shape),
        empty_if(rest[-1], target, logits.shape),
    )
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


@soft_label_losses.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return soft_label_losses_backward(grad, *ctx.saved_tensors, *ctx.options, *ctx.needs_input_grad[:2])
