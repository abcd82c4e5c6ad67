"""The output layer and its loss, without ever holding all the logits.

Tokens go through in chunks: logits, then their gradient in the same memory, then the two gradient products.
For a scalar loss all of that happens in forward, and backward only scales the result, so no product is made
twice. Per-token losses have a gradient for each token, so their backward makes the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.arithmetic import plus
from fastops.ops.checks import check_floats, check_indices, check_shape, complaint, shape_error
from fastops.ops.copy import as_rows, copy_into, merge_dims, to_dtype
from fastops.ops.dtypes import accumulator, matmul_dtype, result_dtype
from fastops.ops.gemm import allows_tf32, gemm_into
from fastops.ops.layout import empty_if
from fastops.ops.loss_kernels import (
    OPTIONS_SCHEMA,
    MaybeTensor,
    check_loss_options,
    cross_entropy_into,
    finish_losses,
    loss_outputs,
    rescale,
)
from fastops.ops.projection import check_layer
from fastops.ops.reduce import sum_middle
from fastops.ops.registry import composite

DEFAULT_WORKSPACE_BYTES = 512 << 20

_SETTINGS_SCHEMA = f"bool[] needs, int workspace_bytes, {OPTIONS_SCHEMA}"


def _headroom(x: Tensor, class_weight: MaybeTensor) -> float:
    """Lifts probabilities near 1 / vocabulary out of float16's subnormal range."""
    return 256.0 if x.dtype == torch.float16 and class_weight is None else 1.0


def _chunk_rows(tokens: int, row_bytes: int, workspace_bytes: int) -> int:
    """Chunks of equal size, in whole pairs of GEMM tiles where the workspace allows."""
    most = max(workspace_bytes // max(row_bytes, 1), 1)
    granule = 256 if most >= 256 else 1
    granules = max(-(-tokens // granule), 1)
    chunks = -(-granules // (most // granule))
    return min(-(-granules // chunks) * granule, max(tokens, 1))


def _gradient_buffers(x: Tensor, weight: Tensor, needs: list[bool]) -> list[Tensor]:
    shapes = (x.shape, weight.shape, weight.shape[:1])
    return [empty_if(needed, x, shape, accumulator(x.dtype)) for needed, shape in zip(needs, shapes, strict=True)]


def _run_chunks(
    x: Tensor,
    weight: Tensor,
    bias: MaybeTensor,
    target: Tensor,
    class_weight: MaybeTensor,
    scales: tuple[MaybeTensor, MaybeTensor, float],
    needs: list[bool],
    workspace_bytes: int,
    *options: Any,
) -> tuple[Tensor, ...]:
    """Returns each token's loss, and the scaled gradients of their sum, in the accumulator dtype."""
    tokens, classes, tf32 = x.shape[0], weight.shape[0], allows_tf32()
    losses = x.new_empty(tokens, dtype=accumulator(x.dtype))
    grad_x, grad_weight, grad_bias = _gradient_buffers(x, weight, needs)
    chunk = _chunk_rows(tokens, classes * x.element_size(), workspace_bytes)
    workspace = x.new_empty((chunk, (classes + 63) // 64 * 64))  # padded, so that every row is aligned
    weight = to_dtype(weight, x.dtype)
    row_scale, *shared_scales = scales
    for start in range(0, max(tokens, 1), chunk):
        rows = slice(start, start + chunk)
        inputs = x[rows]
        padded = workspace[: inputs.shape[0]]
        logits = padded[:, :classes]
        gemm_into(logits, inputs, weight.t(), bias, False, tf32)
        scale = row_scale[rows] if row_scale is not None and row_scale.dim() == 1 else row_scale
        grad_logits = logits if any(needs) else None
        cross_entropy_into(
            losses[rows], grad_logits, logits, target[rows], class_weight, *options, scale, *shared_scales
        )
        if needs[0]:
            gemm_into(grad_x[rows], logits, weight, None, False, tf32)
        if needs[1]:
            gemm_into(grad_weight, logits.t(), inputs, None, start > 0, tf32)
        if needs[2]:
            sums = sum_middle(padded[None], losses.dtype)[0, :classes]
            if start > 0:
                sums = plus(sums, grad_bias)
            copy_into(grad_bias, sums)
    return losses, grad_x, grad_weight, grad_bias


@composite(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, str reduction,"
    f" ScalarType dtype, {_SETTINGS_SCHEMA}) -> (Tensor loss, Tensor factor, Tensor, Tensor, Tensor)"
)
def projected_loss(
    x: Tensor,
    weight: Tensor,
    bias: MaybeTensor,
    target: Tensor,
    class_weight: MaybeTensor,
    reduction: str,
    dtype: torch.dtype,
    *settings: Any,
) -> tuple[Tensor, ...]:
    scales = (None, None, _headroom(x, class_weight))
    losses, *grads = _run_chunks(x, weight, bias, target, class_weight, scales, *settings)
    return *finish_losses(losses, target, class_weight, settings[2], reduction, dtype), *grads


@projected_loss.outputs
def _(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    reduction, dtype, needs = rest[3:6]
    return *loss_outputs(x, reduction, dtype), *_gradient_buffers(x, weight, needs)


@composite(
    "(Tensor grad, Tensor? factor, Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight,"
    f" {_SETTINGS_SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
def projected_loss_backward(grad: Tensor, factor: MaybeTensor, *rest: Any) -> tuple[Tensor, ...]:
    return _run_chunks(rest[0], rest[1], rest[2], rest[3], rest[4], (grad, factor, 1.0), *rest[5:])[1:]


projected_loss_backward.outputs(lambda grad, factor, x, weight, *rest: tuple(_gradient_buffers(x, weight, rest[3])))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, target, class_weight, reduction, _, computed, *ctx.settings = inputs
    _, factor, *grads = output
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
    ctx.is_ready = all(done or not needed for done, needed in zip(computed, ctx.needs_input_grad, strict=False))
    if ctx.is_ready:
        ctx.headroom = _headroom(x, class_weight)
        ctx.save_for_backward(factor, *grads)
    else:
        ctx.save_for_backward(None if reduction == "none" else factor, x, weight, bias, target, class_weight)


@projected_loss.gradient(_save)
def _(ctx: Any, grad: Tensor) -> list[MaybeTensor]:
    factor, *saved = ctx.saved_tensors
    needs = list(ctx.needs_input_grad[:3])
    grads = saved if ctx.is_ready else projected_loss_backward(grad, factor, *saved, needs, *ctx.settings)

    def finish(unfinished: Tensor, dtype: torch.dtype) -> Tensor:
        return (
            rescale(unfinished, grad, factor, 1 / ctx.headroom, dtype) if ctx.is_ready else to_dtype(unfinished, dtype)
        )

    return [finish(grads[i], ctx.dtypes[i]) if needs[i] else None for i in range(3)] + [None] * 2


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: MaybeTensor = None,
    weight: MaybeTensor = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target, ...)` for [..., features] input.

    The logits take about `workspace_bytes`, and at least one token's, however many tokens there are.
    """
    op = "linear_cross_entropy"
    check_floats(op, input=input, linear_weight=linear_weight, linear_bias=linear_bias, weight=weight)
    check_indices(op, "target", target, input.device)
    if input.dim() == 0:
        raise shape_error(op, "input", input, "[..., features]")
    check_shape(op, "target", target, input.shape[:-1])
    dtype = matmul_dtype(input)
    check_layer(op, ("linear_weight", "linear_bias"), linear_weight, linear_bias, input.shape[-1], dtype)
    if workspace_bytes <= 0:
        raise ValueError(complaint(op, "workspace_bytes", workspace_bytes, "a positive number"))
    options = check_loss_options(
        op, input, linear_weight.shape[0], weight, reduction, ignore_index, label_smoothing, softcap, z_loss
    )

    early = torch.is_grad_enabled() and reduction != "none"
    needs = [early and tensor is not None and tensor.requires_grad for tensor in (input, linear_weight, linear_bias)]
    x, labels = as_rows(to_dtype(input, dtype)), merge_dims(target, 0, target.dim())
    loss = projected_loss(
        x,
        linear_weight,
        linear_bias,
        labels,
        weight,
        reduction,
        result_dtype("nll_loss", input),
        needs,
        workspace_bytes,
        *options,
    )[0]
    return loss.view(target.shape) if reduction == "none" else loss
