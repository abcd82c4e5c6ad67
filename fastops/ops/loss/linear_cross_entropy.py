"""The output layer and its loss, in a workspace of a given size.

linear_loss_plan.py chooses a strategy, and linear_loss_strategies.py carries it out.
"""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import (
    as_int,
    check_floats,
    check_indices,
    check_layer,
    check_shape,
    complaint,
    is_integer,
    shape_error,
)
from fastops.ops.core.copy import as_rows, cast_op, merge_dims, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator, matmul_dtype, result_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.layout import empty_like
from fastops.ops.core.registry import composite
from fastops.ops.core.saved import Unsaved
from fastops.ops.core.torch_internals import allows_tf32, is_transformed, retains_graph
from fastops.ops.layers import linear as linear_layer
from fastops.ops.loss.cross_entropy import cross_entropy, cross_entropy_op
from fastops.ops.loss.linear_loss_kernels import PROBLEM_SCHEMA, logit_gradient_into, scale_rows, summarize_logits
from fastops.ops.loss.linear_loss_plan import EARLY, KEEP_SOME, choose_strategy, default_workspace
from fastops.ops.loss.linear_loss_strategies import (
    Notes,
    Problem,
    late_gradients,
    new_gradients,
    new_notes,
    run_early,
)
from fastops.ops.loss.loss_kernels import check_loss_options, finish_losses, loss_outputs, rescale
from fastops.ops.matrix.linear import linear


def _split(arguments: tuple[Any, ...]) -> tuple[Problem, tuple[Any, ...]]:
    size = len(Problem._fields)
    return Problem(*arguments[:size]), arguments[size:]


@composite(
    f"({PROBLEM_SCHEMA}, str reduction, ScalarType dtype, str strategy, bool[] needs, SymInt workspace_bytes)"
    " -> (Tensor loss, Tensor factor, Tensor cast_weight, Tensor summaries, Tensor row_scales, Tensor grad_logits,"
    " Tensor early_x, Tensor early_weight, Tensor early_bias)"
)
def linear_cross_entropy_op(*arguments: Any) -> tuple[Tensor, ...]:
    """Under autocast the weight is float32. Its cast copy is multiplied, and returned for backward."""
    given, (reduction, dtype, strategy, needs, workspace) = _split(arguments)
    p = given._replace(weight=to_dtype(given.weight, given.x.dtype))
    losses = p.x.new_empty(p.x.shape[0], dtype=accumulator(p.x.dtype))
    notes, early = new_notes(p, strategy, needs, workspace)
    if strategy == EARLY:
        run_early(p, losses, notes, early, needs, workspace)
    else:
        kept = (notes.grad_logits, notes.row_scales) if notes.grad_logits.numel() else (None, None)
        rest = max(workspace - notes.grad_logits.nbytes, 1) if strategy == KEEP_SOME else workspace
        summarize_logits(losses, notes.summaries, *kept, *p, 1.0, rest, allows_tf32())
    cast_weight = p.x.new_empty(0) if p.weight is given.weight else p.weight
    return (
        *finish_losses(losses, p.target, p.class_weight, p.ignore_index, reduction, dtype),
        cast_weight,
        *notes,
        *early,
    )


@linear_cross_entropy_op.outputs
def _(*arguments: Any) -> tuple[Tensor, ...]:
    p, (reduction, dtype, strategy, needs, workspace) = _split(arguments)
    cast_weight = p.x.new_empty(0) if p.weight.dtype == p.x.dtype else empty_like(p.weight, p.x.dtype)
    notes, early = new_notes(p, strategy, needs, workspace)
    return *loss_outputs(p.x, reduction, dtype), cast_weight, *notes, *early


@composite(
    f"({PROBLEM_SCHEMA}, Tensor grad, Tensor? factor, Tensor summaries, Tensor row_scales, Tensor grad_logits,"
    " bool[] needs, ScalarType weight_dtype, SymInt workspace_bytes) -> (Tensor, Tensor, Tensor)"
)
def linear_cross_entropy_backward(*arguments: Any) -> tuple[Tensor, ...]:
    p, (grad, factor, summaries, row_scales, grad_logits, needs, weight_dtype, workspace) = _split(arguments)
    if not summaries.is_contiguous() or summaries.data_ptr() % 16:  # A hook on saved tensors has moved them.
        summaries = cast_op(summaries, summaries.dtype, True)

    def write_block(out: Tensor, part: Problem, tokens: slice, first_class: int) -> None:
        upstream = grad[tokens] if grad.dim() else grad
        logit_gradient_into(out, summaries[tokens], upstream, factor, *part, first_class, len(p.weight), allows_tf32())

    notes = Notes(summaries, row_scales, grad_logits)
    return tuple(late_gradients(p, notes, (grad, factor, 1.0), write_block, needs, weight_dtype, workspace))


@linear_cross_entropy_backward.outputs
def _(*arguments: Any) -> tuple[Tensor, ...]:
    p, (*_, needs, weight_dtype, _) = _split(arguments)
    return tuple(new_gradients(p, needs, p.x.dtype, weight_dtype, accumulator(p.x.dtype)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    p, (reduction, dtype, strategy, computed, ctx.workspace) = _split(inputs)
    _, factor, cast_weight, summaries, row_scales, grad_logits, *early = output
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in p[:3]]
    ctx.options, ctx.headroom, ctx.result = p[5:], p.headroom, (reduction, dtype)
    ctx.parameters = Unsaved((p.weight, p.bias))
    # An exported graph may be asked for a gradient that was not wanted when it was traced.
    pairs = zip(computed, ctx.needs_input_grad, strict=False)
    ctx.is_early = strategy == EARLY and all(done or not needed for done, needed in pairs)
    if ctx.is_early:
        ctx.save_for_backward(p.x, p.target, p.class_weight, factor, row_scales, *early)
    else:
        matrix = p.weight if p.weight.dtype == p.x.dtype else cast_weight
        notes = (None if reduction == "none" else factor, summaries, row_scales, grad_logits)
        ctx.save_for_backward(p.x, p.target, p.class_weight, *notes, matrix, p.bias)


def _scale_early(ctx: Any, grad: Tensor, needs: list[bool]) -> list[MaybeTensor]:
    factor, row_scales, *early = ctx.saved_tensors[3:]
    scaling = (grad, factor, 1 / ctx.headroom)
    grad_x = scale_rows(early[0], row_scales, *scaling, ctx.dtypes[0]) if needs[0] else None
    return [grad_x, *[rescale(early[i], *scaling, ctx.dtypes[i]) if needs[i] else None for i in (1, 2)]]


def _multiply_late(ctx: Any, grad: Tensor, needs: list[bool]) -> list[MaybeTensor]:
    x, target, class_weight, factor, summaries, row_scales, grad_logits, matrix, bias = ctx.saved_tensors
    tensors = (x, matrix, bias, target, class_weight)
    x_dtype, weight_dtype, _ = ctx.dtypes
    settings = (needs, x_dtype if weight_dtype == x_dtype else accumulator(x_dtype), ctx.workspace)
    grads = linear_cross_entropy_backward(
        *tensors, *ctx.options, grad, factor, summaries, row_scales, grad_logits, *settings
    )
    return [to_dtype(grads[i], ctx.dtypes[i]) if needs[i] else None for i in range(3)]


def _through_logits(ctx: Any, grad: Tensor, needs: list[bool]) -> list[MaybeTensor]:
    """For a second derivative, which needs them whole."""
    (x, target, class_weight), parameters = ctx.saved_tensors[:3], ctx.parameters.unchanged("linear_cross_entropy")
    # Views, or else an x that was computed from a tied weight would add its share to that weight's gradient.
    operands: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in (x, *parameters)]
    logits = linear_layer.linear(
        operands[0], None, Parameters(*operands[1:]), linear_layer.Options(accumulator(x.dtype))
    )
    loss = cross_entropy_op(logits, target, class_weight, *ctx.result, *ctx.options)[0]
    wanted = [tensor for tensor, needed in zip(operands, needs, strict=True) if needed]
    grads = iter(torch.autograd.grad(loss, wanted, grad, create_graph=True))
    return [next(grads) if needed else None for needed in needs]


@linear_cross_entropy_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> list[MaybeTensor]:
    strategy = _through_logits if torch.is_grad_enabled() else _scale_early if ctx.is_early else _multiply_late
    grads = strategy(ctx, grad, list(ctx.needs_input_grad[:3]))
    if not retains_graph():
        ctx.parameters = None
    return grads


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: MaybeTensor = None,
    weight: MaybeTensor = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    workspace_bytes: int | None = None,
    out_dtype: torch.dtype | None = None,
    options: object = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target, ...)` for [..., features] input.

    The logits, and a float32 sum of the weight's gradient if one is kept, take about `workspace_bytes`, however many
    tokens there are. The default runs at full speed; a small one can cost a third more arithmetic.
    `out_dtype=torch.float32` returns the loss of a half-precision input unrounded. torch's `options` tune its
    own chunks, and change nothing here.

    Probabilities as `target` are as large as the logits, so for them the logits are made whole.
    """
    op = "linear_cross_entropy"
    check_floats(op, 2, input=input, linear_weight=linear_weight, linear_bias=linear_bias, weight=weight)
    if input.dim() == 0:
        raise shape_error(op, "input", input, "[..., features]")
    ignore_index = -100 if ignore_index is None else ignore_index
    dtype = matmul_dtype(input)
    check_layer(op, ("linear_weight", "linear_bias"), linear_weight, linear_bias, input.shape[-1], dtype)
    if workspace_bytes is not None and not (is_integer(workspace_bytes) and workspace_bytes > 0):
        raise ValueError(complaint(op, "workspace_bytes", workspace_bytes, "None or a positive integer"))
    if out_dtype not in (None, dtype, accumulator(dtype)):
        raise TypeError(complaint(op, "out_dtype", out_dtype, f"{dtype}, or float32 for a half type"))
    checked = check_loss_options(
        op, input, linear_weight.shape[0], weight, reduction, ignore_index, label_smoothing, softcap, z_loss
    )
    if isinstance(target, Tensor) and target.is_floating_point() and target.dim() == input.dim():
        check_shape(op, "target", target, (*input.shape[:-1], linear_weight.shape[0]))
        logits, shares = linear(as_rows(input), linear_weight, linear_bias), as_rows(target)
        logits = to_dtype(logits, out_dtype or logits.dtype)
        loss = cross_entropy(
            logits, shares, weight, None, ignore_index, None, reduction, label_smoothing, softcap=softcap, z_loss=z_loss
        )
        return loss.view(input.shape[:-1]) if reduction == "none" else loss
    check_indices(op, "target", target, input.device)
    check_shape(op, "target", target, input.shape[:-1])

    x, labels = as_rows(to_dtype(input, dtype)), merge_dims(target, 0, target.dim())
    result = (reduction, out_dtype or result_dtype("nll_loss", input))
    if is_transformed():
        logits = linear(x, linear_weight, linear_bias, out_dtype=accumulator(dtype))
        loss = cross_entropy_op(logits, labels, weight, *result, *checked)[0]
        return loss.view(target.shape) if reduction == "none" else loss
    operands = (input, linear_weight, linear_bias)
    needs = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in operands]
    workspace = default_workspace(x, linear_weight) if workspace_bytes is None else as_int(workspace_bytes)
    # Early gradients are rounded before the loss scale is known. Class weights of any size would not fit float16 then.
    may_be_early = reduction != "none" and (weight is None or dtype != torch.float16)
    strategy = choose_strategy(x, linear_weight, needs, may_be_early, workspace)
    settings = (*result, strategy, needs, workspace)
    loss = linear_cross_entropy_op(x, linear_weight, linear_bias, labels, weight, *checked, *settings)[0]
    return loss.view(target.shape) if reduction == "none" else loss
