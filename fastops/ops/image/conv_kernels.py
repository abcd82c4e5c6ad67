"""The kernels behind the convolutions, on [batch, channels, height, width], or with a depth before the height.

`padding` is as `torch.nn.functional.pad` takes it: left, right, top, bottom, front, back. A transposed convolution
crops its result by that, so its output padding is negative padding. A weight whose dtype differs from that of x,
as under autocast, is cast first, and the copy is returned for backward.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as T

from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import accumulator, widen
from fastops.ops.core.layout import empty_like, maybe_empty
from fastops.ops.core.registry import kernel

Ints = Sequence[int]

MOMENT_PARTS = 32  # kMomentParts in csrc/conv/conv.h
_OPTIONS = "int[] stride, int[] padding, int[] dilation, SymInt groups, bool channels_last, bool transposed, bool tf32"


class _Options(NamedTuple):
    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int
    channels_last: bool
    transposed: bool
    tf32: bool = False


def output_shape(x: Tensor, weight: Tensor, *options: Any) -> list[int]:
    stride, padding, dilation, groups, _, transposed, _ = _Options(*options)
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for i, (side, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        extent, margins = dilation[i] * (taps - 1) + 1, padding[-2 * i - 2] + padding[-2 * i - 1]
        shape.append(
            (side - 1) * stride[i] + extent - margins if transposed else (side + margins - extent) // stride[i] + 1
        )
    return shape


def _empty_images(like: Tensor, shape: Ints, channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape)
    strides = [shape[1] * math.prod(shape[dim + 1 :]) for dim in range(1, len(shape))]
    return like.new_empty_strided(shape, (strides[0], 1, *strides[1:]))


def _padded(x: Tensor, padding: Ints, sign: int = 1) -> Tensor:
    """Extends before it crops, since a crop may reach into the extension."""
    for amounts in ([max(sign * side, 0) for side in padding], [min(sign * side, 0) for side in padding]):
        x = T.pad(x, amounts) if any(amounts) else x
    return x


def _geometry(options: _Options) -> tuple[Any, ...]:
    """As aten's convolutions take it, with no padding."""
    zeros = [0] * len(options.stride)
    return options.stride, zeros, options.dilation, options.transposed, zeros, options.groups


def _moments(y: Tensor) -> Tensor:
    """All in the first part."""
    values = widen(y.detach()).transpose(0, 1).flatten(1)
    moments = values.new_zeros(MOMENT_PARTS, 3, y.shape[1])
    if y.numel() > 0:
        moments[0, 0], moments[0, 1] = values.shape[1], values.mean(1)
        moments[0, 2] = (values - moments[0, 1, :, None]).square().sum(1)
    return moments


@kernel(
    "conv",
    f"(Tensor x, Tensor weight, Tensor? bias, bool with_moments, {_OPTIONS})"
    " -> (Tensor y, Tensor? cast_weight, Tensor? moments)",
)
def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None, with_moments: bool, *rest: Any) -> tuple[Any, ...]:
    options = _Options(*rest)
    images = widen(x) if options.transposed else _padded(widen(x), options.padding)
    y = torch.convolution(images, widen(weight.to(x.dtype)), None, *_geometry(options))
    y = _padded(y, options.padding, -1) if options.transposed else y
    y = (y if bias is None else y + bias.reshape(-1, *[1] * (x.dim() - 2))).to(x.dtype)
    return y, weight, _moments(y) if with_moments else None


@conv_forward.outputs
def _(x: Tensor, weight: Tensor, bias: Tensor | None, with_moments: bool, *options: Any) -> tuple[Any, ...]:
    return (
        _empty_images(x, output_shape(x, weight, *options), _Options(*options).channels_last),
        None if weight.dtype == x.dtype else _empty_images(x, weight.shape, True),
        maybe_empty(x, (MOMENT_PARTS, 3, weight.shape[0]), accumulator(x.dtype) if with_moments else None),
    )


@kernel(
    "conv",
    "(Tensor grad, Tensor x, Tensor weight, Tensor? cast_weight, bool wants_x, bool wants_weight,"
    f" ScalarType? bias_dtype, {_OPTIONS}) -> (Tensor? grad_x, Tensor? grad_weight, Tensor? grad_bias)",
)
def conv_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    (_, wants_x, wants_weight, _), options = rest[:4], _Options(*rest[4:])
    grad, x, weight = widen(grad), widen(x), widen(weight.to(x.dtype))
    operands = (_padded(grad, options.padding), x) if options.transposed else (grad, _padded(x, options.padding))
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        *operands, weight, None, *_geometry(options), [wants_x, wants_weight, False]
    )
    if wants_x and not options.transposed:
        grad_x = _padded(grad_x, options.padding, -1)
    return grad_x, grad_weight, grad.sum((0, *range(2, grad.dim())))


@conv_backward.outputs
def _(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    _, wants_x, wants_weight, bias_dtype = rest[:4]
    return (
        _empty_images(x, x.shape, _Options(*rest[4:]).channels_last) if wants_x else None,
        empty_like(weight) if wants_weight else None,
        maybe_empty(grad, grad.shape[1:2], bias_dtype),
    )


def _product_flops(x: Tensor, weight: Tensor, *options: Any) -> int:
    shape = x.shape if _Options(*options).transposed else output_shape(x, weight, *options)
    return 2 * shape[0] * math.prod(shape[2:]) * weight.numel()


def _forward_flops(x: Tensor, weight: Tensor, bias: Tensor | None, with_moments: bool, *options: Any) -> int:
    return _product_flops(x, weight, *options)


def _backward_flops(grad: Tensor, x: Tensor, weight: Tensor, cast_weight: Tensor | None, *rest: Any) -> int:
    return _product_flops(x, weight, *rest[3:]) * sum(rest[:2])


def _backward_bytes(grad: Tensor, x: Tensor, weight: Tensor, cast_weight: Tensor | None, *wanted: Any) -> int:
    multiplied = weight if cast_weight is None else cast_weight
    return bytes_of(grad, multiplied if wanted[0] else None, x if wanted[1] else None)


conv_forward.cost = Cost(flops=_forward_flops)
conv_backward.cost = Cost(flops=_backward_flops, argument_bytes=_backward_bytes)
