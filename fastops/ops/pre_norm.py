"""The two halves of Llama's layer, each with its RMSNorm inside, for eager mode.

Backward normalises again instead of keeping the norm's result, and the gradients that meet at the residual stream are
added by the kernels that make them. So there is less to store, and no pass for a sum.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.checks import check_floats, check_mixable, check_shape
from fastops.ops.copy import to_dtype
from fastops.ops.dtypes import matmul_dtype
from fastops.ops.fork import arrived
from fastops.ops.gemm import allows_tf32
from fastops.ops.mlp import gated_layers
from fastops.ops.norm import normalize, normalize_backward
from fastops.ops.projection import (
    MaybeTensor,
    Wanted,
    check_layer,
    dtype_if,
    keeps_slopes,
    layer_gradients,
    operand,
    project,
)


def _normalize(ctx: Any, x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    normed, _, statistics = normalize.without_gradient(x, None, gain, None, ctx.eps, False, "llama", ctx.dtype)
    return normed, statistics


def _backward_to_stream(
    ctx: Any, grads: Sequence[Tensor], weights: Sequence[Tensor], grad_stream: MaybeTensor, x: Tensor, gain: Tensor
) -> tuple[MaybeTensor, MaybeTensor, list[tuple[Tensor, Tensor]]]:
    """Through layers that all read the norm. Gives the gradients of x, of the gain, and of each weight and bias."""
    normed, statistics = _normalize(ctx, x, gain)
    needs_x, needs_gain = ctx.needs_input_grad[:2]
    grad_normed, of_layers = None, []
    for grad, weight, wanted in zip(grads, weights, ctx.wanted, strict=False):
        if needs_x or needs_gain:
            grad_normed, _, of_weight, of_bias = layer_gradients(grad, normed, weight, wanted, addend=grad_normed)
        else:
            _, _, of_weight, of_bias = layer_gradients(grad, normed, None, wanted)
        of_layers.append((of_weight, of_bias))
    if grad_normed is None:
        return None, None, of_layers
    grad_x, _, grad_gain, _ = normalize_backward(
        grad_normed, grad_stream, x, statistics, gain, False, "llama", needs_x, None, dtype_if(needs_gain, gain), None
    )
    return grad_x, grad_gain, of_layers


def _where_needed(ctx: Any, grads: Sequence[MaybeTensor]) -> tuple[MaybeTensor, ...]:
    return tuple(grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=True))


class FastopsNormedProjections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, settings: tuple[Any, ...], *parameters: Any) -> tuple[Tensor, ...]:
        (ctx.eps, ctx.dtype), tf32 = settings, allows_tf32()
        normed, _ = _normalize(ctx, x, gain)
        dtypes = list(map(dtype_if, ctx.needs_input_grad[3:], parameters))
        ctx.wanted, results, operands = list(map(Wanted, dtypes[::2], dtypes[1::2])), [], []
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            y, rounded = project.without_gradient(normed, weight, bias, None, ctx.dtype, tf32)
            results.append(y)
            operands.append(operand(weight, rounded))
        ctx.save_for_backward(x, gain, *operands)
        return x.detach(), *results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[MaybeTensor, ...]:
        grad_stream, *of_results = arrived("normed_projections", grads)
        x, gain, *weights = ctx.saved_tensors
        grad_x, grad_gain, of_layers = _backward_to_stream(ctx, of_results, weights, grad_stream, x, gain)
        return _where_needed(ctx, [grad_x, grad_gain, None, *[grad for pair in of_layers for grad in pair]])


class FastopsNormedGatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, settings: tuple[Any, ...], *weights: Tensor) -> Tensor:
        ctx.eps, ctx.dtype, activation, keep = settings
        normed, _ = _normalize(ctx, x, gain)
        y, rounded_down, hidden, rounded_gate, rounded_up, *slopes = gated_layers.body(
            normed, *weights, x, x.dtype, activation, keep
        )
        ctx.wanted = [Wanted(dtype) for dtype in map(dtype_if, ctx.needs_input_grad[3:], weights)]
        operands = map(operand, weights, (rounded_gate, rounded_up, rounded_down))
        ctx.save_for_backward(x, gain, hidden if ctx.needs_input_grad[5] else None, *slopes, *operands)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[MaybeTensor, ...]:
        (grad,) = arrived("normed_gated_mlp", grads)
        x, gain, hidden, gate_slope, up_slope, *inner, w_down = ctx.saved_tensors
        *of_inner, of_down, _ = layer_gradients(
            to_dtype(grad, ctx.dtype), hidden, w_down, ctx.wanted[2], slopes=(gate_slope, up_slope)
        )
        grad_x, grad_gain, ((of_gate, _), (of_up, _)) = _backward_to_stream(ctx, of_inner, inner, grad, x, gain)
        return _where_needed(ctx, [grad_x, grad_gain, None, of_gate, of_up, of_down])


def _checked_dtype(op: str, x: Tensor, gain: Tensor, layers: Sequence[tuple[Tensor, MaybeTensor]]) -> torch.dtype:
    """The dtype of the products."""
    check_floats(op, x=x, gain=gain)
    check_shape(op, "gain", gain, x.shape[-1:])
    check_mixable(op, "the dtype of gain", gain.dtype, x.dtype)
    dtype = matmul_dtype(x if x.dtype == torch.float32 else gain)
    check_mixable(op, "the dtype of x", x.dtype, dtype)
    for weight, bias in layers:
        check_floats(op, x=x, weight=weight, bias=bias)
        check_layer(op, ("weight", "bias"), weight, bias, x.shape[-1], dtype)
    return dtype


def normed_projections(
    x: Tensor, gain: Tensor, eps: float, layers: Sequence[tuple[Tensor, MaybeTensor]]
) -> tuple[Tensor, ...]:
    """An alias of `x` for the residual to use, then `linear(rms_norm(x), weight, bias)` for each layer."""
    dtype = _checked_dtype("normed_projections", x, gain, layers)
    return FastopsNormedProjections.apply(x, gain, (eps, dtype), *[tensor for layer in layers for tensor in layer])


def normed_gated_mlp(x: Tensor, gain: Tensor, eps: float, weights: Sequence[Tensor], activation: str) -> Tensor:
    """`x + gated_mlp(rms_norm(x), *weights)`."""
    op, (w_gate, w_up, w_down) = "normed_gated_mlp", weights
    dtype = _checked_dtype(op, x, gain, [(w_gate, None), (w_up, None)])
    check_shape(op, "w_up", w_up, w_gate.shape)
    check_shape(op, "w_down", w_down, w_gate.shape[::-1])
    check_layer(op, ("w_down", ""), w_down, None, w_gate.shape[0], dtype)
    return FastopsNormedGatedMlp.apply(x, gain, (eps, dtype, activation, keeps_slopes()), *weights)
