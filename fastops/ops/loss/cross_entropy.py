"""Cross-entropy on logits."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import (
    check_constant,
    check_floats,
    check_indices,
    check_mixable,
    check_reduction,
    check_shape,
    complaint,
    shape_error,
)
from fastops.ops.core.copy import as_rows, merge_dims, to_dtype
from fastops.ops.core.dtypes import result_dtype, widen
from fastops.ops.core.memo import by_signature
from fastops.ops.core.registry import kernel
from fastops.ops.loss.loss_kernels import (
    OPTIONS_SCHEMA,
    LossOptions,
    check_loss_options,
    checked_labels,
    loss_outputs,
    reduce_losses,
)
from fastops.ops.loss.soft_labels import soft_label_losses
from fastops.ops.rows.reduce import sum_op

_OP = "cross_entropy"


def _rows(logits: Tensor, target: Tensor, weight: Tensor | None, o: LossOptions) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient, whether or not its label is ignored."""
    classes = logits.shape[1]
    labels = checked_labels(target, classes, o.ignore_index)[:, None]
    z = o.softcap * torch.tanh(widen(logits) / o.softcap) if o.softcap else widen(logits)
    log_p, lse = z.log_softmax(1), z.logsumexp(1, keepdim=True)
    mass = torch.full_like(z, o.smoothing / max(classes, 1))
    mass = mass.scatter_add(1, labels, torch.full_like(lse, 1 - o.smoothing)) * (1 if weight is None else weight)
    losses = -torch.where(mass != 0, mass * log_p, 0).sum(1, keepdim=True) + (o.z_loss * lse**2 if o.z_loss else 0)
    grad_z = log_p.exp() * (mass.sum(1, keepdim=True) + 2 * o.z_loss * lse) - mass
    return losses[:, 0], grad_z * (1 - (z / o.softcap) ** 2) if o.softcap else grad_z


@kernel(
    "loss",
    f"(Tensor logits, Tensor target, Tensor? weight, str reduction, ScalarType dtype, {OPTIONS_SCHEMA})"
    " -> (Tensor loss, Tensor factor)",
)
def cross_entropy_op(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str, dtype: torch.dtype, *options: Any
) -> tuple[Tensor, Tensor]:
    o = LossOptions(*options)
    losses = torch.where(target != o.ignore_index, _rows(logits, target, weight, o)[0], 0)
    if reduction == "none":
        return losses, losses
    return reduce_losses.body(losses, target, weight, o.ignore_index, reduction == "mean", dtype)


@kernel(
    "loss", f"(Tensor grad, Tensor? factor, Tensor logits, Tensor target, Tensor? weight, {OPTIONS_SCHEMA}) -> Tensor"
)
def cross_entropy_backward(
    grad: Tensor, factor: Tensor | None, logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> Tensor:
    o = LossOptions(*options)
    scaled = _rows(logits, target, weight, o)[1] * grad.reshape(-1, 1) * (1 if factor is None else factor)
    return torch.where((target != o.ignore_index)[:, None], scaled, 0)


cross_entropy_op.outputs(lambda logits, target, weight, reduction, dtype, *_: loss_outputs(logits, reduction, dtype))
cross_entropy_backward.outputs(lambda grad, factor, logits, *_: logits.new_empty(logits.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, weight, reduction, _, *ctx.options = inputs
    ctx.save_for_backward(None if reduction == "none" else output[1], logits, target, weight)


@cross_entropy_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return cross_entropy_backward(grad, *ctx.saved_tensors, *ctx.options), None, None


def _classes_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1) if x.dim() > 2 else x


def _reduce_rows(losses: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    if reduction == "none":
        return to_dtype(losses, dtype)
    return sum_op(losses, 1, losses.shape[0] if reduction == "mean" else 1, dtype).view(())


@by_signature
def _check(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, size_average: Any, reduce: Any, *settings: Any
) -> tuple[str, torch.dtype, LossOptions]:
    is_soft = isinstance(target, Tensor) and target.is_floating_point()
    check_floats(_OP, input=x, weight=weight, target=target if is_soft else None)
    if x.dim() == 0:
        raise shape_error(_OP, "input", x, "[classes] or [batch, classes, ...]")
    *rows, classes = _classes_last(x).shape
    reduction = check_reduction(_OP, reduction, size_average, reduce)
    options = check_loss_options(_OP, x, classes, weight, reduction, *settings)
    if is_soft:
        check_shape(_OP, "target", target, x.shape)
        check_mixable(_OP, "the dtype of target", target.dtype, x.dtype)
        if options.ignore_index >= 0:
            accepted = "a negative one, since target has probabilities"
            raise ValueError(complaint(_OP, "ignore_index", options.ignore_index, accepted))
    else:
        check_indices(_OP, "target", target, x.device)
        check_shape(_OP, "target", target.squeeze(0) if x.dim() == 1 else target, rows)
    return reduction, result_dtype("nll_loss", x), options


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
    legacy = (size_average, reduce)
    reduction, dtype, options = _check(
        input, target, weight, reduction, *legacy, ignore_index, label_smoothing, softcap, z_loss
    )
    check_constant(_OP, "weight", weight)
    logits = _classes_last(input)
    if target.is_floating_point():
        losses = soft_label_losses(as_rows(logits), as_rows(_classes_last(target)), weight, *options[1:])
        loss = _reduce_rows(losses, reduction, torch.promote_types(dtype, target.dtype))
    else:
        labels = merge_dims(target, 0, target.dim())
        loss = cross_entropy_op(as_rows(logits), labels, weight, reduction, dtype, *options)[0]
    return loss.view(logits.shape[:-1]) if reduction == "none" else loss
