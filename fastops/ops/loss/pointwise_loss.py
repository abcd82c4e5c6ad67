"""Losses that compare an input with a target element by element."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import (
    broadcast_shape,
    check_broadcasts_to,
    check_constant,
    check_floats,
    check_mixable,
    check_reduction,
    check_shape,
    complaint,
)
from fastops.ops.core.copy import contiguous
from fastops.ops.core.dtypes import accumulator, result_dtype, widen
from fastops.ops.core.layout import empty_if, empty_like, in_memory_order
from fastops.ops.core.registry import kernel
from fastops.ops.elementwise.curves import log1p_exp
from fastops.ops.rows.reduce import broadcast, sum_to

_COMPARISON_SCHEMA = "Tensor input, Tensor target, Tensor? weight, Tensor? positive_weight, str distance, float beta"


def _compare(
    input: Tensor, target: Tensor, weight: Tensor | None, positive_weight: Tensor | None, distance: str, beta: float
) -> list[Tensor]:
    """The weighted losses, and their derivatives by the input and by the target."""
    x, t = widen(input), widen(target)
    error = x - t
    if distance == "squared":
        results = [error * error, 2 * error, -2 * error]
    elif distance == "smooth_l1":
        near = error.abs() < beta
        derivative = torch.where(near, error / (beta or 1), error.sign())
        results = [torch.where(near, error * derivative / 2, error.abs() - beta / 2), derivative, -derivative]
    else:
        positive = 1 if positive_weight is None else widen(positive_weight)
        if_negative, if_positive = log1p_exp(x), positive * log1p_exp(-x)
        derivative = (1 - t) * x.sigmoid() - positive * t * (-x).sigmoid()
        results = [(1 - t) * if_negative + t * if_positive, derivative, if_positive - if_negative]
    return results if weight is None else [result * weight for result in results]


@kernel("pointwise_loss", f"({_COMPARISON_SCHEMA}, str reduction, ScalarType dtype) -> (Tensor loss, Tensor factor)")
def pointwise_loss(input: Tensor, target: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`factor` is the derivative of a scalar loss by each element's."""
    *options, reduction, _ = rest
    losses = _compare(input, target, weight, *options)[0]
    if reduction == "none":
        return losses, losses
    if reduction == "weighted_mean":
        divisor = widen(weight).expand(input.shape).sum()
    else:
        divisor = losses.new_tensor(input.numel() if reduction == "mean" else 1)
    return losses.sum() / divisor, torch.where(divisor == 0, 0, 1 / divisor)


@kernel(
    "pointwise_loss",
    f"(Tensor grad, Tensor? factor, {_COMPARISON_SCHEMA}, ScalarType? input_dtype, ScalarType? target_dtype)"
    " -> (Tensor grad_input, Tensor grad_target)",
)
def pointwise_loss_backward(grad: Tensor, factor: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    _, by_input, by_target = _compare(*rest[:-2])
    scale = widen(grad) if factor is None else widen(grad) * factor
    return by_input * scale, by_target * scale


@pointwise_loss.outputs
def _(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    reduction, dtype = rest[-2:]
    loss = empty_like(input, dtype) if reduction == "none" else input.new_empty((), dtype=dtype)
    return loss, empty_if(reduction != "none", input, (), accumulator(input.dtype))


@pointwise_loss_backward.outputs
def _(grad: Tensor, factor: Tensor | None, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(empty_like(input, dtype) if dtype else input.new_empty(0, dtype=torch.float32) for dtype in rest[-2:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.distance, ctx.beta, reduction, _ = inputs
    ctx.save_for_backward(None if reduction == "none" else output[1], *tensors)


@pointwise_loss.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    _, input, target, *_ = saved = ctx.saved_tensors
    dtypes = [x.dtype if needed else None for x, needed in zip((input, target), ctx.needs_input_grad, strict=False)]
    grad_input, grad_target = pointwise_loss_backward(grad, *saved, ctx.distance, ctx.beta, *dtypes)
    return grad_input, sum_to(grad_target, target.shape, target.dtype) if dtypes[1] else None


def _loss(
    op: str,
    input: Tensor,
    target: Tensor,
    weights: tuple[Tensor | None, Tensor | None],
    distance: str,
    beta: float,
    reduction: str,
) -> Tensor:
    for name, tensor in zip(("target", "weight", "pos_weight"), (target, *weights), strict=True):
        if tensor is not None:
            check_mixable(op, f"the dtype of {name}", tensor.dtype, input.dtype)
            check_broadcasts_to(op, name, tensor, input.shape)
            check_constant(op, name, None if name == "target" else tensor)
    # Autocast treats all these losses as it treats nll_loss.
    dtype = torch.promote_types(result_dtype("nll_loss", input), target.dtype)

    def loss(input: Tensor, target: Tensor) -> Tensor:
        return pointwise_loss(input, target, *weights, distance, beta, reduction, dtype)[0]

    if reduction == "none" and distance == "logistic" and target.is_contiguous():  # torch's follows the target.
        return contiguous(loss(input, target))
    is_elementwise = reduction == "none" and target.shape == input.shape and weights[0] is None and weights[1] is None
    return in_memory_order(loss, input, target) if is_elementwise else loss(input, target)


def _regression_loss(
    op: str, input: Tensor, target: Tensor, weight: Tensor | None, distance: str, beta: float, reduction: str
) -> Tensor:
    check_floats(op, 2, input=input, target=target, weight=weight)
    check_shape(op, "weight", weight, input.shape)
    if target.shape != input.shape:
        shape = broadcast_shape(op, "the shape of target", target.shape, input.shape)
        if not torch.compiler.is_compiling():
            message = f"fastops.{op}: target {tuple(target.shape)} and input {tuple(input.shape)} are broadcast"
            warnings.warn(message + ", which is seldom what is meant", stacklevel=3)
        if tuple(shape) != input.shape:
            input = broadcast(input, shape)
    if weight is not None and reduction == "mean":
        reduction = "weighted_mean"
    return _loss(op, input, target, (weight, None), distance, beta, reduction)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.mse_loss`."""
    reduction = check_reduction("mse_loss", reduction, size_average, reduce)
    return _regression_loss("mse_loss", input, target, weight, "squared", 0.0, reduction)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.l1_loss`."""
    reduction = check_reduction("l1_loss", reduction, size_average, reduce)
    return _regression_loss("l1_loss", input, target, weight, "smooth_l1", 0.0, reduction)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """As `torch.nn.functional.smooth_l1_loss`."""
    op = "smooth_l1_loss"
    if not beta >= 0:
        raise ValueError(complaint(op, "beta", beta, "0 or more"))
    return _regression_loss(
        op, input, target, None, "smooth_l1", beta, check_reduction(op, reduction, size_average, reduce)
    )


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.binary_cross_entropy_with_logits`."""
    op = "binary_cross_entropy_with_logits"
    check_floats(op, 2, input=input, target=target, weight=weight, pos_weight=pos_weight)
    check_shape(op, "target", target, input.shape)
    reduction = check_reduction(op, reduction, size_average, reduce)
    return _loss(op, input, target, (weight, pos_weight), "logistic", 0.0, reduction)
