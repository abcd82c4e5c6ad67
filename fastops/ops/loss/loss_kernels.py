"""The kernels and the options of the losses on class labels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_constant, check_mixable, check_shape, complaint
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator, widen
from fastops.ops.core.registry import kernel


class LossOptions(NamedTuple):
    """Zero switches each of the last three off."""

    ignore_index: int
    smoothing: float
    softcap: float
    z_loss: float


OPTIONS_SCHEMA = "int ignore_index, float smoothing, float softcap, float z_loss"


def check_loss_options(
    op: str,
    like: Tensor,
    classes: int,
    weight: MaybeTensor,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> LossOptions:
    check_choice(op, "reduction", reduction, ("mean", "sum", "none"))
    if weight is not None:
        check_shape(op, "weight", weight, (classes,))
        check_mixable(op, "the dtype of weight", weight.dtype, like.dtype)
        check_constant(op, "weight", weight)
    if not 0 <= smoothing <= 1:
        raise ValueError(complaint(op, "label_smoothing", smoothing, "0 to 1"))
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(complaint(op, "softcap", softcap, "None, or positive and finite"))
    if not z_loss >= 0:
        raise ValueError(complaint(op, "z_loss", z_loss, "0 or more"))
    return LossOptions(ignore_index, smoothing, 0.0 if softcap is None else softcap, z_loss)


def checked_labels(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """For plain implementations. An ignored label becomes 0."""
    counts = target != ignore_index
    labels = target.long() * counts
    if (counts & ((labels < 0) | (labels >= classes))).any():
        raise IndexError(f"fastops: a class label is out of range; expected 0 to {classes - 1}, or {ignore_index}")
    return labels


def label_weights(target: Tensor, weight: MaybeTensor, ignore_index: int) -> Tensor:
    valid = target != ignore_index
    return valid if weight is None else weight.index_select(0, target * valid) * valid


@kernel(
    "loss",
    "(Tensor(a!)? losses, Tensor(b!)? grad, Tensor logits, Tensor target, Tensor? weight,"
    f" {OPTIONS_SCHEMA}, Tensor? row_scale, Tensor? shared_scale) -> ()",
)
def cross_entropy_into(
    losses: MaybeTensor, grad: MaybeTensor, logits: Tensor, target: Tensor, weight: MaybeTensor, *rest: Any
) -> None:
    """Writes each row's loss and its scaled gradient."""
    ignore_index, smoothing, softcap, z_loss, *scales = rest
    classes, valid = logits.shape[1], (target != ignore_index)[:, None]
    labels = checked_labels(target, classes, ignore_index)[:, None]
    z = softcap * torch.tanh(widen(logits) / softcap) if softcap else widen(logits)
    log_p, lse = z.log_softmax(1), z.logsumexp(1, keepdim=True)
    mass = torch.full_like(z, smoothing / max(classes, 1)).scatter_add_(1, labels, torch.full_like(lse, 1 - smoothing))
    if weight is not None:
        mass *= weight
    if losses is not None:
        loss = -torch.where(mass != 0, mass * log_p, 0).sum(1, keepdim=True) + (z_loss * lse**2 if z_loss else 0)
        losses.copy_(torch.where(valid, loss, 0)[:, 0])
    if grad is not None:
        slope = log_p.exp() * (mass.sum(1, keepdim=True) + 2 * z_loss * lse) - mass
        if softcap:
            slope *= 1 - (z / softcap) ** 2
        for scale in scales:
            slope *= 1 if scale is None else scale.reshape(-1, 1)
        grad.copy_(torch.where(valid, slope, 0))


@kernel(
    "loss",
    "(Tensor losses, Tensor target, Tensor? weight, int ignore_index, bool mean, ScalarType dtype)"
    " -> (Tensor loss, Tensor factor)",
)
def reduce_losses(
    losses: Tensor, target: Tensor, weight: MaybeTensor, ignore_index: int, mean: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`factor` is the derivative by each row's loss: 0 if every label is ignored."""
    total = label_weights(target, weight, ignore_index).sum(dtype=losses.dtype) if mean else losses.new_ones(())
    return losses.sum() / total, torch.where(total == 0, 0, 1 / total)


reduce_losses.outputs(lambda losses, *rest: (losses.new_empty((), dtype=rest[-1]), losses.new_empty(())))


@kernel("loss", "(Tensor x, Tensor first, Tensor second, float constant, ScalarType dtype) -> Tensor")
def rescale(x: Tensor, first: Tensor, second: Tensor, constant: float, dtype: torch.dtype) -> Tensor:
    return x * (widen(first) * second * constant)


rescale.outputs(lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1]))


def loss_outputs(like: Tensor, reduction: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The fake of `finish_losses`, for the rows of `like`."""
    each = reduction == "none"
    return like.new_empty(like.shape[:1] if each else (), dtype=dtype), like.new_empty(
        (0,) if each else (), dtype=accumulator(like.dtype)
    )


def finish_losses(
    losses: Tensor, target: Tensor, weight: MaybeTensor, ignore_index: int, reduction: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if reduction == "none":
        return to_dtype(losses, dtype), losses.new_empty(0)
    return reduce_losses(losses, target, weight, ignore_index, reduction == "mean", dtype)
