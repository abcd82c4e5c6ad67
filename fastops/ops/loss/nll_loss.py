"""The negative log-likelihood. Its ops take an input of [batch, classes, inner], and a target of [batch, inner]."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_floats, check_indices, check_reduction, check_shape, shape_error
from fastops.ops.core.copy import merge_dims
from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import accumulator, result_dtype, widen
from fastops.ops.core.layout import empty_if
from fastops.ops.core.registry import composite, kernel
from fastops.ops.loss.loss_kernels import check_loss_options, checked_labels, finish_losses, label_weights

_LABELS_SCHEMA = "Tensor target, Tensor? weight, int ignore_index"


@kernel("loss", f"(Tensor x, {_LABELS_SCHEMA}) -> Tensor")
def nll_loss_forward(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    picked = widen(x.gather(1, checked_labels(target, x.shape[1], ignore_index)[:, None])).flatten()
    return torch.where(
        target.flatten() == ignore_index, 0, -picked * label_weights(target.flatten(), weight, ignore_index)
    )


nll_loss_forward.cost = Cost(argument_bytes=lambda x, target, *_: bytes_of(target) + target.numel() * x.itemsize)


@kernel("loss", f"(Tensor grad, Tensor? factor, {_LABELS_SCHEMA}, SymInt classes, ScalarType dtype) -> Tensor")
def nll_loss_backward(
    grad: Tensor, factor: Tensor | None, target: Tensor, weight: Tensor | None, ignore_index: int, *rest: Any
) -> Tensor:
    (batch, inner), classes = target.shape, rest[0]
    grads = -widen(grad) * (1 if factor is None else factor) * label_weights(target.flatten(), weight, ignore_index)
    labels = checked_labels(target, classes, ignore_index)[:, None]
    return grads.new_zeros(batch, classes, inner).scatter_(1, labels, grads.view(labels.shape))


@composite(f"(Tensor x, {_LABELS_SCHEMA}, str reduction, ScalarType dtype) -> (Tensor loss, Tensor factor)")
def nll_loss_op(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, *rest: Any
) -> tuple[Tensor, Tensor]:
    losses = nll_loss_forward(x, target, weight, ignore_index)
    return finish_losses(losses, merge_dims(target, 0, 2), weight, ignore_index, *rest)


nll_loss_forward.outputs(lambda x, target, *_: x.new_empty(target.numel(), dtype=accumulator(x.dtype)))
nll_loss_backward.outputs(
    lambda grad, factor, target, *rest: grad.new_empty((target.shape[0], rest[-2], target.shape[1]), dtype=rest[-1])
)


@nll_loss_op.outputs
def _(x: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    each, dtype = rest[-2] == "none", rest[-1]
    return x.new_empty((target.numel(),) if each else (), dtype=dtype), empty_if(not each, x, (), accumulator(x.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, target, weight, ignore_index, reduction, _ = inputs
    ctx.options = (ignore_index, x.shape[1], x.dtype)
    ctx.save_for_backward(None if reduction == "none" else output[1], target, weight)


@nll_loss_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (nll_loss_backward(grad, *ctx.saved_tensors, *ctx.options),)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """As `torch.nn.functional.nll_loss`."""
    op = "nll_loss"
    check_floats(op, input=input, weight=weight)
    check_indices(op, "target", target, input.device)
    if input.dim() == 0:
        raise shape_error(op, "input", input, "[classes] or [batch, classes, ...]")
    target = target.squeeze(0) if input.dim() == 1 else target
    check_shape(op, "target", target, () if input.dim() == 1 else (input.shape[0], *input.shape[2:]))
    x, labels = (input.unsqueeze(0), target.unsqueeze(0)) if input.dim() == 1 else (input, target)
    reduction = check_reduction(op, reduction, size_average, reduce)
    check_loss_options(op, input, x.shape[1], weight, reduction, ignore_index, 0.0, None, 0.0)
    x, labels = merge_dims(x, 2, x.dim()), merge_dims(labels, 1, labels.dim())
    loss = nll_loss_op(x, labels, weight, ignore_index, reduction, result_dtype(op, input))[0]
    return loss.view(target.shape) if reduction == "none" else loss
