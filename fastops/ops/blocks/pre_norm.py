"""The two halves of Llama's layer, each with its RMSNorm inside, for eager mode.

The norm's backward gives its result again, so that is not kept, and the gradients that meet at the residual stream are
added by the kernels that make them. So there is less to store, and no pass for a sum.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_floats, check_mixable, check_shape
from fastops.ops.core.copy import join, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype
from fastops.ops.core.gradients import checked_gradients, dtype_if, may_run_backward
from fastops.ops.matrix.gemm import allows_tf32
from fastops.ops.matrix.mlp import gated_layers
from fastops.ops.matrix.projection import Wanted, check_layer, layer_gradients, operand, project
from fastops.ops.rows.norm import normalize, normalize_backward


def _normalize(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, _, statistics = normalize.without_gradient(x, None, gain, None, eps, False, "llama", ctx.dtype)
    return normed, statistics


def _backward_to_stream(
    ctx: Any, grads: Sequence[Tensor], weights: Sequence[Tensor], grad_stream: Tensor, *of_norm: Tensor
) -> tuple[Tensor, Tensor, list[tuple[Tensor, ...]]]:
    """Through layers that all read the norm. Gives the gradients of x, of the gain, and of each weight and bias."""
    grad_normed, wanted = None, ctx.wanted[: len(grads)]
    for grad, weight in zip(grads, weights, strict=True):
        grad_normed = layer_gradients(grad, None, weight, Wanted(None), addend=grad_normed)[0]
    dtypes = (dtype_if(ctx.needs_input_grad[1], of_norm[-1]), None, None, ctx.dtype if any(map(any, wanted)) else None)
    grad_x, _, grad_gain, _, normed = normalize_backward(
        grad_normed, grad_stream, *of_norm, False, "llama", ctx.needs_input_grad[0], None, *dtypes
    )
    of_layers = [layer_gradients(grad, normed, None, each)[2:] for grad, each in zip(grads, wanted, strict=True)]
    return grad_x, grad_gain, of_layers


def _where_needed(ctx: Any, grads: Sequence[MaybeTensor]) -> tuple[MaybeTensor, ...]:
    return tuple(grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=True))


def _stacked(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return join(list(weights), dtype).view(-1, weights[0].shape[1])


class FastopsNormedProjections(torch.autograd.Function):
    """The layers' weights are stacked for one product. Doing that again in backward is cheaper than keeping them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, settings: tuple[Any, ...], *parameters: Any) -> tuple[Tensor, ...]:
        (eps, ctx.dtype), weights, biases = settings, parameters[::2], parameters[1::2]
        normed, statistics = _normalize(ctx, x, gain, eps)
        bias = None if biases[0] is None else join(list(biases), biases[0].dtype)
        y, _ = project.without_gradient(normed, _stacked(weights, ctx.dtype), bias, None, ctx.dtype, allows_tf32())
        needs = ctx.needs_input_grad
        ctx.wanted = [Wanted(dtype_if(any(needs[3::2]), weights[0]), dtype_if(any(needs[4::2]), bias))]
        ctx.save_for_backward(x, statistics, gain, *weights)
        return x.detach(), y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[MaybeTensor, ...]:
        grad_stream, grad = checked_gradients("normed_projections", grads)
        x, statistics, gain, *weights = ctx.saved_tensors
        stacked, sizes = _stacked(weights, ctx.dtype), [weight.shape[0] for weight in weights]
        grad_x, grad_gain, (of_stack,) = _backward_to_stream(ctx, [grad], [stacked], grad_stream, x, statistics, gain)
        of_weights, of_biases = [
            total.split_with_sizes(sizes) if dtype else [None] * len(sizes)
            for total, dtype in zip(of_stack, ctx.wanted[0], strict=True)
        ]
        return _where_needed(ctx, [grad_x, grad_gain, None, *chain(*zip(of_weights, of_biases, strict=True))])


class FastopsNormedGatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, settings: tuple[Any, ...], *weights: Tensor) -> Tensor:
        eps, ctx.dtype, activation, keep = settings
        normed, statistics = _normalize(ctx, x, gain, eps)
        y, rounded_down, hidden, rounded_gate, rounded_up, *slopes = gated_layers.body(
            normed, *weights, x, x.dtype, activation, keep
        )
        ctx.wanted = [Wanted(dtype) for dtype in map(dtype_if, ctx.needs_input_grad[3:], weights)]
        operands = map(operand, weights, (rounded_gate, rounded_up, rounded_down))
        ctx.save_for_backward(x, statistics, gain, hidden if ctx.needs_input_grad[5] else None, *slopes, *operands)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[MaybeTensor, ...]:
        (grad,) = checked_gradients("normed_gated_mlp", grads)
        *of_norm, hidden, gate_slope, up_slope, w_gate, w_up, w_down = ctx.saved_tensors
        *of_inner, of_down, _ = layer_gradients(
            to_dtype(grad, ctx.dtype), hidden, w_down, ctx.wanted[2], slopes=(gate_slope, up_slope)
        )
        grad_x, grad_gain, ((of_gate, _), (of_up, _)) = _backward_to_stream(
            ctx, of_inner, (w_gate, w_up), grad, *of_norm
        )
        return _where_needed(ctx, [grad_x, grad_gain, None, of_gate, of_up, of_down])


def _checked_dtype(op: str, x: Tensor, gain: Tensor, layers: Sequence[tuple[Tensor, MaybeTensor]]) -> torch.dtype:
    """The dtype of the products."""
    check_floats(op, 2, x=x, gain=gain)
    check_shape(op, "gain", gain, x.shape[-1:])
    check_mixable(op, "the dtype of gain", gain.dtype, x.dtype)
    dtype = matmul_dtype(x if x.dtype == torch.float32 else gain)
    check_mixable(op, "the dtype of x", x.dtype, dtype)
    for weight, bias in layers:
        check_floats(op, 2, x=x, weight=weight, bias=bias)
        check_layer(op, ("weight", "bias"), weight, bias, x.shape[-1], dtype)
    return dtype


def normed_projections(
    x: Tensor, gain: Tensor, eps: float, layers: Sequence[tuple[Tensor, MaybeTensor]]
) -> tuple[Tensor, ...]:
    """An alias of `x` for the residual to use, and `linear(rms_norm(x), weight, bias)` of the layers, side by side.

    Their weights have one dtype, and either all or none of them have a bias.
    """
    dtype = _checked_dtype("normed_projections", x, gain, layers)
    return FastopsNormedProjections.apply(x, gain, (eps, dtype), *chain(*layers))


def normed_gated_mlp(x: Tensor, gain: Tensor, eps: float, weights: Sequence[Tensor], activation: str) -> Tensor:
    """`x + gated_mlp(rms_norm(x), *weights)`."""
    op, (w_gate, w_up, w_down) = "normed_gated_mlp", weights
    dtype = _checked_dtype(op, x, gain, [(w_gate, None), (w_up, None)])
    check_shape(op, "w_up", w_up, w_gate.shape)
    check_shape(op, "w_down", w_down, w_gate.shape[::-1])
    check_layer(op, ("w_down", ""), w_down, None, w_gate.shape[0], dtype)
    return FastopsNormedGatedMlp.apply(x, gain, (eps, dtype, activation, may_run_backward()), *weights)
