"""Convolutions in one and two dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_dtype, check_floats, check_shape, complaint, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.image.conv_kernels import convolve, output_sides
from fastops.ops.matrix.gemm import allows_tf32

Sides = int | Sequence[int]

_INTEGERS, _LISTS = (int, numpy.integer, torch.SymInt), (list, tuple)
_LONGEST_SIDE = 2**30  # Kernels count rows and columns in 32 bits.
_MOST_REMEMBERED = 4096

_remembered: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def _per_side(op: str, name: str, value: Sides, rank: int, least: int) -> list[int]:
    """As (height, width). The rows of a 1-D convolution take the least value."""
    values: list[Any] = list(value) if isinstance(value, _LISTS) else [value]
    accepted = "an integer" if rank == 1 else "one or two integers"
    if len(values) not in (1, rank) or not all([isinstance(item, _INTEGERS) for item in values]):
        raise TypeError(complaint(op, name, repr(value), accepted))
    sides = [int(item) for item in values]
    if min(sides) < least or max(sides) >= _LONGEST_SIDE:
        raise ValueError(complaint(op, name, repr(value), f"{accepted} from {least} up, below 2^30"))
    return [sides[0] if rank == 2 else least, sides[-1]]


def _padding(
    op: str, padding: Sides | str, rank: int, weight: Tensor, stride: list[int], dilation: list[int]
) -> list[int]:
    """As (left, right, top, bottom)."""
    if not isinstance(padding, str):
        rows, cols = _per_side(op, "padding", padding, rank, 0)
        return [cols, cols, rows, rows]
    check_choice(op, "padding", padding, ("same", "valid"))
    if padding == "valid":
        return [0, 0, 0, 0]
    if stride != [1, 1]:
        raise ValueError(complaint(op, "stride", tuple(stride[-rank:]), "1, since padding is 'same'"))
    rows, cols = [dilation[i] * (weight.shape[2 + i] - 1) for i in range(2)]
    return [cols // 2, cols - cols // 2, rows // 2, rows - rows // 2]


def _suggests_channels_last(x: Tensor) -> bool:
    """torch's rule: strides grow from channels over columns and rows to images, and a tie means contiguous."""
    shape, strides = x.shape, x.stride()
    reach = strides[1]
    for dim in (1, 3, 2):
        if strides[dim] < reach:
            return False
        reach = strides[dim] * shape[dim]
    return bool(shape[0] != 0 and 0 < strides[1] < reach <= strides[0])


def _check_operands(op: str, rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    check_floats(op, 2, input=input, weight=weight, bias=bias)
    sides = "length" if rank == 1 else "height, width"
    if input.dim() not in (rank + 1, rank + 2) or any([size == 0 for size in input.shape[-rank - 1 :]]):
        raise shape_error(op, "input", input, f"[batch, channels, {sides}] or [channels, {sides}]; only batch may be 0")
    channels = input.shape[-rank - 1]
    if not isinstance(groups, _INTEGERS):
        raise TypeError(complaint(op, "groups", repr(groups), "an integer"))
    if groups < 1 or channels % groups != 0:
        raise ValueError(complaint(op, "groups", groups, f"a divisor of the input's {channels} channels"))
    if weight.dim() != rank + 2 or weight.shape[1] * groups != channels or weight.numel() == 0:
        raise shape_error(op, "weight", weight, f"[out_channels, {channels // groups}, {sides}], not empty")
    if weight.shape[0] % groups != 0:
        raise ValueError(complaint(op, "groups", groups, f"a divisor of the weight's {weight.shape[0]} filters"))
    check_shape(op, "bias", bias, weight.shape[:1])
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.dtype != input.dtype:
            check_dtype(op, name, matmul_dtype(parameter), matmul_dtype(input))


def _options(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Sides, Sides | str, Sides, int]
) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    """Checks a call. Gives the input and the weight in four dimensions, and the options of `convolve` but the last."""
    op, (stride, padding, dilation, groups) = "conv1d" if rank == 1 else "conv2d", geometry
    _check_operands(op, rank, input, weight, bias, groups)
    x = input if input.dim() == rank + 2 else input.unsqueeze(0)
    channels_last = rank == 2 and (_suggests_channels_last(x) or _suggests_channels_last(weight))
    if rank == 1:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    steps, gaps = _per_side(op, "stride", stride, rank, 1), _per_side(op, "dilation", dilation, rank, 1)
    margins = _padding(op, padding, rank, weight, steps, gaps)
    if any([side < 1 for side in output_sides(x, weight, steps, margins, gaps)]):
        raise shape_error(op, "input", input, "sides that, once padded, are no shorter than the dilated kernel")
    if x.shape[2] + 2 * margins[3] >= _LONGEST_SIDE or x.shape[3] + 2 * margins[1] >= _LONGEST_SIDE:
        raise shape_error(op, "input", input, "sides that, once padded, are below 2^30")
    return x, weight, (steps, margins, gaps, int(groups), channels_last)


def remembered_options(x: Tensor, weight: Tensor, geometry: tuple[Any, Any, Any, int]) -> tuple[Any, ...]:
    """For 4-D operands of the right dtypes. A call like an earlier one is not checked again."""
    key = (x.shape, x.stride(), x.device, weight.shape, weight.stride(), weight.device, geometry)
    options = _remembered.get(key)
    if options is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        options = _remembered[key] = _options(2, x, weight, None, geometry)[2]
    return *options, allows_tf32()


def takes_moments(weight: Tensor, groups: int) -> bool:
    """A depthwise convolution does not."""
    return not (isinstance(weight, Tensor) and groups != 1 and weight.shape[:2] == (groups, 1))


def _convolution(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any, with_moments: bool = False
) -> tuple[Tensor, Tensor]:
    x, weight, options = _options(rank, input, weight, bias, geometry)
    y, _, moments = convolve(to_dtype(x, matmul_dtype(x)), weight, bias, with_moments, *options, allows_tf32())
    y = y.squeeze(2) if rank == 1 else y
    return y if input.dim() == rank + 2 else y.squeeze(0), moments


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    return _convolution(1, input, weight, bias, stride, padding, dilation, groups)[0]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv2d`. The result is channels-last, the fastest layout, if the input or weight is."""
    return _convolution(2, input, weight, bias, stride, padding, dilation, groups)[0]


def conv2d_with_moments(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sides,
    padding: Sides | str,
    dilation: Sides,
    groups: int,
) -> tuple[Tensor, Tensor]:
    """`conv2d`, and the statistics of its rounded output that batch norm needs, as [parts, 3, out_channels].

    The parts divide the pixels, and each holds a count, which may be 0, a mean, and the sum of squared deviations
    from that mean. They have no gradient. A depthwise convolution takes no statistics, and returns no parts.
    """
    return _convolution(
        2, input, weight, bias, stride, padding, dilation, groups, with_moments=takes_moments(weight, groups)
    )
