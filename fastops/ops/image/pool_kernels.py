"""The ops under pooling, on [batch, channels, height, width].

A `window` is the kernel, the stride, the padding and the dilation, each down and then across; with a kernel of 0 it is
adaptive. `height` and `width` are the sides of the op's result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as T

from fastops.ops.core.channel_order import empty_in_order, has_channels_last
from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.registry import kernel
from fastops.ops.core.torch_internals import adaptive_avg_pool2d_backward

Window = Sequence[int]

ADAPTIVE = (0, 0, 1, 1, 0, 0, 1, 1)
LARGEST_BYTE_WINDOW = 256  # kLargestByteWindow in csrc/pool/pool.h
_GEOMETRY = "int[] window, SymInt height, SymInt width"


def span(window: Window, axis: int) -> int:
    return (window[axis] - 1) * window[6 + axis] + 1


def output_side(size: int, window: Window, axis: int, ceil_mode: bool) -> int:
    stride, padding = window[2 + axis], window[4 + axis]
    room = size + 2 * padding - span(window, axis)
    if ceil_mode:  # The last window may overhang the padding, but not start in it.
        room = min(room + stride - 1, size + padding - 1)
    return room // stride + 1


def _torch_options(window: Window, before: Sequence[int], after: Sequence[int]) -> tuple[Any, ...]:
    """The kernel, the stride, the padding and the `ceil_mode` that lead from the one pair of sides to the other."""
    ceil_mode = any(after[axis] != output_side(before[axis], window, axis, False) for axis in range(2))
    return window[0:2], window[2:4], window[4:6], ceil_mode


def _window_starts(window: Window, pooled: Tensor) -> tuple[Tensor, Tensor]:
    rows, cols = (
        torch.arange(pooled.shape[2 + i], device=pooled.device) * window[2 + i] - window[4 + i] for i in (0, 1)
    )
    return rows[:, None], cols


def _resized(like: Tensor, height: int, width: int, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    return empty_in_order(like, (*like.shape[:2], height, width), channels_last, dtype)


@kernel("pool", f"(Tensor x, {_GEOMETRY}, ScalarType? winner_dtype) -> (Tensor y, Tensor winners)")
def max_pool2d_op(
    x: Tensor, window: Window, height: int, width: int, winner_dtype: torch.dtype | None
) -> tuple[Tensor, ...]:
    """An int64 winner is a position in the plane, and a uint8 one a position in the window's span."""
    *options, ceil_mode = _torch_options(window, x.shape[2:], (height, width))
    y, places = torch.ops.aten.max_pool2d_with_indices(x, *options, window[6:], ceil_mode)
    is_all_padding = torch.ops.aten.max_pool2d(x.new_zeros(1, *x.shape[2:]), *options, window[6:], ceil_mode) < 0
    if winner_dtype != torch.uint8:
        return y, places.masked_fill(is_all_padding, -1)
    top, left = _window_starts(window, y)
    places = (places // x.shape[3] - top) * span(window, 1) + places % x.shape[3] - left
    return y, places.masked_fill(is_all_padding, 0)


@max_pool2d_op.outputs
def _(x: Tensor, window: Window, height: int, width: int, winner_dtype: torch.dtype | None) -> tuple[Tensor, ...]:
    layout = (x, height, width, has_channels_last(x))
    return _resized(*layout), _resized(*layout, winner_dtype) if winner_dtype else x.new_empty(0, dtype=torch.int64)


@kernel("pool", f"(Tensor grad, Tensor winners, {_GEOMETRY}, bool channels_last) -> Tensor")
def max_pool2d_backward(grad: Tensor, winners: Tensor, window: Window, height: int, width: int, _: bool) -> Tensor:
    places = winners.long()
    if winners.dtype == torch.uint8:
        top, left = _window_starts(window, grad)
        rows, cols = top + places // span(window, 1), left + places % span(window, 1)
        places = torch.where((rows < 0) | (cols < 0), -1, rows * width + cols)
    # One more place, in front, takes the windows that nothing won.
    sums = widen(grad.new_zeros(*grad.shape[:2], 1 + height * width))
    return sums.scatter_add_(2, places.flatten(2) + 1, widen(grad).flatten(2))[..., 1:].unflatten(2, (height, width))


@kernel("pool", f"(Tensor x, Tensor? weight, {_GEOMETRY}) -> (Tensor y, Tensor winners)")
def max_pool_before_norm(x: Tensor, weight: MaybeTensor, window: Window, height: int, width: int) -> tuple[Tensor, ...]:
    """The values that would win after a batch norm with this weight. The winners are bytes."""
    keys = x if weight is None else x * weight.sign()[:, None, None]
    winners, places = [max_pool2d_op.body(keys, window, height, width, kind)[1] for kind in (torch.uint8, torch.int64)]
    return x.flatten(2).gather(2, places.flatten(2)).view(places.shape), winners


@max_pool_before_norm.outputs
def _(x: Tensor, weight: MaybeTensor, window: Window, height: int, width: int) -> tuple[Tensor, ...]:
    return _resized(x, height, width, True), _resized(x, height, width, True, torch.uint8)


@kernel(
    "pool",
    "(Tensor grad, Tensor winners, int[] window, Tensor x, Tensor? weight, Tensor mean, Tensor variance, float eps,"
    " Tensor grad_weight, Tensor grad_bias) -> Tensor",
)
def max_pool_before_norm_backward(grad: Tensor, winners: Tensor, window: Window, x: Tensor, *norm: Any) -> Tensor:
    """`grad` took the norm's statistics for constants. This adds what flows through them, to every pixel."""
    weight, mean, variance, eps, grad_weight, grad_bias = [
        widen(each)[:, None, None] if isinstance(each, Tensor) else each for each in norm
    ]
    rstd = torch.rsqrt(variance + eps)
    share = (1 if weight is None else weight) * rstd / (x.numel() // x.shape[1])
    spread = max_pool2d_backward.body(grad, winners, window, *x.shape[2:], True)
    return spread - (grad_bias + (x - mean) * rstd * grad_weight) * share


max_pool_before_norm_backward.outputs(lambda grad, winners, window, x, *_: _resized(x, x.shape[2], x.shape[3], True))


@kernel("pool", f"(Tensor x, {_GEOMETRY}, int divisor, bool counts_padding) -> Tensor")
def avg_pool2d_op(x: Tensor, window: Window, height: int, width: int, divisor: int, counts_padding: bool) -> Tensor:
    """A `divisor` of 0 stands for each window's size."""
    x = widen(x).contiguous()  # On a GPU, torch's gradient is wrong for channels-last input with unequal paddings.
    if window[0] == 0:
        return T.adaptive_avg_pool2d(x, (height, width))
    options = _torch_options(window, x.shape[2:], (height, width))
    return torch.ops.aten.avg_pool2d(x, *options, counts_padding, divisor or None)


@kernel("pool", f"(Tensor grad, {_GEOMETRY}, int divisor, bool counts_padding, bool channels_last) -> Tensor")
def avg_pool2d_backward(
    grad: Tensor, window: Window, height: int, width: int, divisor: int, counts_padding: bool, _: bool
) -> Tensor:
    grad = widen(grad).contiguous()
    x = grad.new_zeros(*grad.shape[:2], height, width)
    if grad.numel() == 0:
        return x
    if window[0] == 0:
        return adaptive_avg_pool2d_backward(grad, x)
    options = _torch_options(window, (height, width), grad.shape[2:])
    return torch.ops.aten.avg_pool2d_backward(grad, x, *options, counts_padding, divisor or None)


avg_pool2d_op.outputs(lambda x, window, height, width, *_: _resized(x, height, width, has_channels_last(x)))
max_pool2d_backward.outputs(lambda grad, winners, window, *layout: _resized(grad, *layout))
avg_pool2d_backward.outputs(lambda grad, window, height, width, *rest: _resized(grad, height, width, rest[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[0].shape, has_channels_last(inputs[0]), inputs[1:]
    if type(output) is tuple:
        ctx.save_for_backward(output[1])


@max_pool2d_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    shape, channels_last, (window, *_) = ctx.settings
    return (max_pool2d_backward(grad, *ctx.saved_tensors, window, *shape[2:], channels_last),)


@avg_pool2d_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    shape, channels_last, (window, _, _, *options) = ctx.settings
    return (avg_pool2d_backward(grad, window, *shape[2:], *options, channels_last),)
