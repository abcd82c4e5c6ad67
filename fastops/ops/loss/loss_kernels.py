"""The kernels and the options of the losses on class labels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_constant, check_mixable, check_shape, complaint
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator, widen
from fastops.ops.core.plain import check_values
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
    message = f"fastops: a class label is out of range; expected 0 to {classes - 1}, or {ignore_index}"
    check_values(counts & ((labels < 0) | (labels >= classes)), message)
    return labels


def label_weights(target: Tensor, weight: MaybeTensor, ignore_index: int) -> Tensor:
    valid = target != ignore_index
    return valid if weight is None else weight.index_select(0, target * valid) * valid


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
