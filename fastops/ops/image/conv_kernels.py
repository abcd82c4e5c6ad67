"""The kernels behind the convolutions, on [batch, channels, height, width].

`padding` is (left, right, top, bottom). A weight whose dtype differs from that of x, as under autocast, is rounded
first, and the copy is returned for backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as T

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import accumulator, widen
from fastops.ops.core.gradients import dtype_if
from fastops.ops.core.layout import empty_like, optional_output
from fastops.ops.core.registry import kernel

Ints = Sequence[int]

MOMENT_PARTS = 32  # kMomentParts in csrc/conv/conv.h
_OPTIONS = "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last, bool tf32"


def output_sides(x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints) -> list[int]:
    padded = (x.shape[2] + padding[2] + padding[3], x.shape[3] + padding[0] + padding[1])
    return [(padded[i] - dilation[i] * (weight.shape[2 + i] - 1) - 1) // stride[i] + 1 for i in range(2)]


def _empty_images(like: Tensor, shape: Ints, channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape)
    _, channels, height, width = shape
    return like.new_empty_strided(shape, (height * width * channels, 1, width * channels, channels))


def _moments(y: Tensor) -> Tensor:
    """All in the first part."""
    values = widen(y).transpose(0, 1).flatten(1)
    moments = values.new_zeros(MOMENT_PARTS, 3, y.shape[1])
    if y.numel() > 0:
        moments[0, 0], moments[0, 1] = values.shape[1], values.mean(1)
        moments[0, 2] = (values - moments[0, 1, :, None]).square().sum(1)
    return moments


@kernel(
    "conv",
    f"(Tensor x, Tensor weight, Tensor? bias, bool with_moments, {_OPTIONS})"
    " -> (Tensor y, Tensor rounded, Tensor moments)",
)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, with_moments: bool, *options: Any) -> tuple[Any, ...]:
    stride, padding, dilation, groups = options[:4]
    y = T.conv2d(T.pad(widen(x), padding), widen(weight.to(x.dtype)), None, stride, 0, dilation, groups)
    y = (y if bias is None else y + bias[:, None, None]).to(x.dtype)
    return y, weight, _moments(y) if with_moments else None


@convolve.outputs
def _(x: Tensor, weight: Tensor, bias: Tensor | None, with_moments: bool, *options: Any) -> tuple[Tensor, ...]:
    stride, padding, dilation, _, channels_last, _ = options
    shape = (x.shape[0], weight.shape[0], *output_sides(x, weight, stride, padding, dilation))
    return (
        _empty_images(x, shape, channels_last),
        x.new_empty(0) if weight.dtype == x.dtype else _empty_images(x, weight.shape, True),
        x.new_empty((MOMENT_PARTS if with_moments else 0, 3, weight.shape[0]), dtype=accumulator(x.dtype)),
    )


@kernel(
    "conv",
    "(Tensor grad, Tensor x, Tensor weight, Tensor rounded, bool wants_x, bool wants_weight, ScalarType? bias_dtype,"
    f" {_OPTIONS}) -> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias)",
)
def convolve_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    _, wants_x, wants_weight, _, stride, padding, dilation, groups = rest[:8]
    grad, padded, weight = widen(grad), T.pad(widen(x), padding), widen(weight.to(x.dtype))
    grad_padded, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, padded, weight, None, stride, [0, 0], dilation, False, [0, 0], groups, [wants_x, wants_weight, False]
    )
    return T.pad(grad_padded, [-side for side in padding]) if wants_x else None, grad_weight, grad.sum((0, 2, 3))


@convolve_backward.outputs
def _(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, wants_x, wants_weight, bias_dtype, *_, channels_last, _ = rest
    return (
        _empty_images(x, x.shape, channels_last) if wants_x else x.new_empty(0),
        empty_like(weight) if wants_weight else weight.new_empty(0),
        optional_output(grad, weight.shape[:1], bias_dtype),
    )


def _forward_flops(x: Tensor, weight: Tensor, bias: Tensor | None, with_moments: bool, *options: Any) -> int:
    height, width = output_sides(x, weight, *options[:3])
    return 2 * x.shape[0] * height * width * weight.numel()


def _backward_flops(grad: Tensor, x: Tensor, weight: Tensor, rounded: Tensor, *wanted: Any) -> int:
    return 2 * grad.numel() * weight.shape[1:].numel() * sum(wanted[:2])


def _backward_bytes(grad: Tensor, x: Tensor, weight: Tensor, rounded: Tensor, *wanted: Any) -> int:
    multiplied = rounded if rounded.numel() > 0 else weight
    return bytes_of(grad, multiplied if wanted[0] else None, x if wanted[1] else None)


convolve.cost = Cost(flops=_forward_flops)
convolve_backward.cost = Cost(flops=_backward_flops, argument_bytes=_backward_bytes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, _, *ctx.options = inputs
    ctx.save_for_backward(x, weight, output[1])
    ctx.bias_dtype = dtype_if(ctx.needs_input_grad[2], bias)


@convolve.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    x, weight, rounded = ctx.saved_tensors
    wanted = (*ctx.needs_input_grad[:2], ctx.bias_dtype)
    return convolve_backward(to_dtype(grad, x.dtype), x, weight, rounded, *wanted, *ctx.options)
