"""Pooling in two dimensions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_floats, complaint, is_integer, shape_error
from fastops.ops.core.copy import contiguous
from fastops.ops.core.gradients import may_run_backward
from fastops.ops.core.memo import by_signature
from fastops.ops.image.pool_kernels import (
    ADAPTIVE,
    LARGEST_BYTE_WINDOW,
    avg_pool2d_op,
    max_pool2d_op,
    output_side,
    span,
)
from fastops.ops.rows.reduce import mean

Sides = int | Sequence[int]

# Kernels count the places of a plane in 32 bits.
_LARGEST_PLANE, _LARGEST_OPTION = 2**30, 2**28


def _check_input(op: str, x: Tensor) -> None:
    check_floats(op, input=x)
    if x.dim() not in (3, 4) or any([size == 0 for size in x.shape[-3:]]):
        raise shape_error(op, "input", x, "[batch, channels, height, width] or the last three; only batch may be 0")
    if x.shape[-2] * x.shape[-1] >= _LARGEST_PLANE:
        raise shape_error(op, "input", x, "a height times a width below 2^30")


def _as_batch(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else contiguous(x).unsqueeze(0)  # One image is never channels-last to torch.


def _pair(op: str, name: str, value: Any, least: int) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 2) or not all([is_integer(item) for item in values]):
        raise TypeError(complaint(op, name, repr(value), "one or two integers"))
    if not all([least <= item < _LARGEST_OPTION for item in values]):
        raise ValueError(complaint(op, name, repr(value), f"integers from {least} up, below 2^28"))
    return [item if isinstance(item, torch.SymInt) else int(item) for item in (values[0], values[-1])]  # type: ignore[misc]


@by_signature
def window_and_sides(
    op: str, x: Tensor, kernel_size: Sides, stride: Sides | None, padding: Sides, dilation: Sides, ceil_mode: bool
) -> tuple[list[int], int, int]:
    _check_input(op, x)
    kernel, margins = _pair(op, "kernel_size", kernel_size, 1), _pair(op, "padding", padding, 0)
    has_stride = stride is not None and not (isinstance(stride, list | tuple) and len(stride) == 0)
    steps = _pair(op, "stride", stride, 1) if has_stride else kernel
    if 2 * margins[0] > kernel[0] or 2 * margins[1] > kernel[1]:
        raise ValueError(complaint(op, "padding", repr(padding), f"at most half of the kernel, {tuple(kernel)}"))
    window = [*kernel, *steps, *margins, *_pair(op, "dilation", dilation, 1)]
    height, width = [output_side(x.shape[axis - 2], window, axis, ceil_mode) for axis in range(2)]
    if height < 1 or width < 1:
        spans = (span(window, 0), span(window, 1))
        raise ValueError(complaint(op, "the size of a plane", tuple(x.shape[-2:]), f"room for a window of {spans}"))
    return window, height, width


def max_pool2d(
    input: Tensor,
    kernel_size: Sides,
    stride: Sides | None = None,
    padding: Sides = 0,
    dilation: Sides = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool2d`. Backward keeps one byte for each output, and not the input."""
    window, height, width = window_and_sides("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode)
    winner_dtype = torch.int64 if return_indices else None
    if may_run_backward() and not return_indices:
        winner_dtype = torch.uint8 if span(window, 0) * span(window, 1) <= LARGEST_BYTE_WINDOW else torch.int64
    y, winners = max_pool2d_op(_as_batch(input), window, height, width, winner_dtype)
    if input.dim() == 3:
        y, winners = y.squeeze(0), winners.squeeze(0)
    return (y, winners) if return_indices else y


def avg_pool2d(
    input: Tensor,
    kernel_size: Sides,
    stride: Sides | None = None,
    padding: Sides = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool2d`."""
    geometry = window_and_sides("avg_pool2d", input, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override is not None and (not is_integer(divisor_override) or divisor_override == 0):
        raise ValueError(complaint("avg_pool2d", "divisor_override", divisor_override, "an integer other than 0"))
    y = avg_pool2d_op(_as_batch(input), *geometry, divisor_override or 0, count_include_pad)
    return y if input.dim() == 4 else y.squeeze(0)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool2d`."""
    op = "adaptive_avg_pool2d"
    _check_input(op, input)
    if isinstance(output_size, list | tuple) and len(output_size) == 2:
        output_size = [input.shape[axis - 2] if side is None else side for axis, side in enumerate(output_size)]
    height, width = _pair(op, "output_size", output_size, 0)
    if height == 1 and width == 1:
        return mean(input, (-2, -1), keepdim=True)  # It spreads one long sum over many threads.
    y = avg_pool2d_op(_as_batch(input), ADAPTIVE, height, width, 0, False)
    return y if input.dim() == 4 else y.squeeze(0)
