"""Cross-entropy on logits."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import (
    check_floats,
    check_indices,
    check_mixable,
    check_reduction,
    check_shape,
    complaint,
    shape_error,
)
from fastops.ops.core.copy import as_rows, merge_dims, to_dtype
from fastops.ops.core.dtypes import accumulator, result_dtype
from fastops.ops.core.registry import composite
from fastops.ops.loss.loss_kernels import (
    OPTIONS_SCHEMA,
    check_loss_options,
    cross_entropy_into,
    finish_losses,
    loss_outputs,
)
from fastops.ops.loss.soft_labels import soft_label_losses
from fastops.ops.rows.reduce import sum_over


@composite(
    f"(Tensor logits, Tensor target, Tensor? weight, str reduction, ScalarType dtype, {OPTIONS_SCHEMA})"
    " -> (Tensor loss, Tensor factor)"
)
def logits_loss(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str, dtype: torch.dtype, *options: Any
) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[0], dtype=accumulator(logits.dtype))
    cross_entropy_into(losses, None, logits, target, weight, *options, None, None)
    return finish_losses(losses, target, weight, options[0], reduction, dtype)


@composite(f"(Tensor grad, Tensor? factor, Tensor logits, Tensor target, Tensor? weight, {OPTIONS_SCHEMA}) -> Tensor")
def logits_loss_backward(grad: Tensor, factor: Tensor | None, logits: Tensor, *rest: Any) -> Tensor:
    grad_logits = logits.new_empty(logits.shape)
    cross_entropy_into(None, grad_logits, logits, *rest, grad, factor)
    return grad_logits


logits_loss.outputs(lambda logits, target, weight, reduction, dtype, *_: loss_outputs(logits, reduction, dtype))
logits_loss_backward.outputs(lambda grad, factor, logits, *_: logits.new_empty(logits.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, weight, reduction, _, *ctx.options = inputs
    ctx.save_for_backward(None if reduction == "none" else output[1], logits, target, weight)


@logits_loss.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return logits_loss_backward(grad, *ctx.saved_tensors, *ctx.options), None, None


def _classes_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1) if x.dim() > 2 else x


def _reduce_rows(losses: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    if reduction == "none":
        return to_dtype(losses, dtype)
    return sum_over(losses, 1, losses.shape[0] if reduction == "mean" else 1, dtype).view(())


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`, for class indices or probabilities.

    `softcap` first maps the logits to `softcap * tanh(logits / softcap)`. `z_loss` adds that multiple of the
    squared log-sum-exp to each loss.
    """
    op = "cross_entropy"
    soft = isinstance(target, Tensor) and target.is_floating_point()
    check_floats(op, input=input, weight=weight, target=target if soft else None)
    if input.dim() == 0:
        raise shape_error(op, "input", input, "[classes] or [batch, classes, ...]")
    logits = _classes_last(input)
    reduction, dtype = check_reduction(op, reduction, size_average, reduce), result_dtype("nll_loss", input)
    options = check_loss_options(
        op, input, logits.shape[-1], weight, reduction, ignore_index, label_smoothing, softcap, z_loss
    )
    if soft:
        check_shape(op, "target", target, input.shape)
        check_mixable(op, "the dtype of target", target.dtype, input.dtype)
        if ignore_index >= 0:
            raise ValueError(
                complaint(op, "ignore_index", ignore_index, "a negative one, since target has probabilities")
            )
        losses = soft_label_losses(as_rows(logits), as_rows(_classes_last(target)), weight, *options[1:])
        loss = _reduce_rows(losses, reduction, torch.promote_types(dtype, target.dtype))
    else:
        check_indices(op, "target", target, input.device)
        target = target.squeeze(0) if input.dim() == 1 else target
        check_shape(op, "target", target, logits.shape[:-1])
        loss = logits_loss(as_rows(logits), merge_dims(target, 0, target.dim()), weight, reduction, dtype, *options)[0]
    return loss.view(logits.shape[:-1]) if reduction == "none" else loss
