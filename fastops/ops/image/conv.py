"""Convolutions in one to three dimensions, and transposed ones."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_dtype, check_floats, check_shape, complaint, shape_error
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.layout import suggests_channels_last
from fastops.ops.core.memo import by_signature
from fastops.ops.image.conv_kernels import output_shape
from fastops.ops.layers import conv as layer

Sides = int | Sequence[int]

_INTEGERS, _LISTS = (int, numpy.integer, torch.SymInt), (list, tuple)
_LONGEST_SIDE = 2**30  # Kernels count rows and columns in 32 bits.
_SIDES = {1: "length", 2: "height, width", 3: "depth, height, width"}
_WIDEST_MERGED_GROUP = 21  # channels; see csrc/conv/merged_groups.h


def _per_side(op: str, name: str, value: Sides, rank: int, least: int) -> list[int]:
    """For at least two sides. The rows of a 1-D convolution take the least value."""
    values: list[Any] = list(value) if isinstance(value, _LISTS) else [value]
    accepted = ("an integer", "one or two integers", "one or three integers")[rank - 1]
    if len(values) not in (1, rank) or not all([isinstance(item, _INTEGERS) for item in values]):
        raise TypeError(complaint(op, name, repr(value), accepted))
    sides = [int(item) for item in values] * (rank // len(values))
    if min(sides) < least or max(sides) >= _LONGEST_SIDE:
        raise ValueError(complaint(op, name, repr(value), f"{accepted} from {least} up, below 2^30"))
    return [least, *sides] if rank == 1 else sides


def _margins(
    op: str, padding: Sides | str, rank: int, weight: Tensor, stride: list[int], dilation: list[int]
) -> list[tuple[int, int]]:
    """Before and after each side."""
    if not isinstance(padding, str):
        return [(side, side) for side in _per_side(op, "padding", padding, rank, 0)]
    check_choice(op, "padding", padding, ("same", "valid"))
    if padding == "same" and max(stride) != 1:
        raise ValueError(complaint(op, "stride", tuple(stride[-rank:]), "1, since padding is 'same'"))
    totals = [0 if padding == "valid" else gap * (weight.shape[2 + i] - 1) for i, gap in enumerate(dilation)]
    return [(total // 2, total - total // 2) for total in totals]


def _transposed_margins(
    op: str, padding: Sides, output_padding: Sides, rank: int, stride: list[int], dilation: list[int]
) -> list[tuple[int, int]]:
    extras = _per_side(op, "output_padding", output_padding, rank, 0)
    if any([extra >= max(stride[i], dilation[i]) for i, extra in enumerate(extras)]):
        raise ValueError(complaint(op, "output_padding", repr(output_padding), "less than the stride or the dilation"))
    return [(side, side - extras[i]) for i, side in enumerate(_per_side(op, "padding", padding, rank, 0))]


def _check_operands(
    op: str, rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> None:
    check_floats(op, 2, input=input, weight=weight, bias=bias)
    sides = _SIDES[rank]
    if input.dim() not in (rank + 1, rank + 2) or any([size == 0 for size in input.shape[-rank - 1 :]]):
        raise shape_error(op, "input", input, f"[batch, channels, {sides}] or [channels, {sides}]; only batch may be 0")
    channels = input.shape[-rank - 1]
    if not isinstance(groups, _INTEGERS):
        raise TypeError(complaint(op, "groups", repr(groups), "an integer"))
    if groups < 1 or channels % groups != 0:
        raise ValueError(complaint(op, "groups", groups, f"a divisor of the input's {channels} channels"))
    is_whole = weight.dim() == rank + 2 and weight.numel() != 0
    if not is_whole or (weight.shape[0] if transposed else weight.shape[1] * groups) != channels:
        first = f"{channels}, out_channels / groups" if transposed else f"out_channels, {channels // groups}"
        raise shape_error(op, "weight", weight, f"[{first}, {sides}], not empty")
    if weight.shape[0] % groups != 0:
        raise ValueError(complaint(op, "groups", groups, f"a divisor of the weight's {weight.shape[0]} filters"))
    check_shape(op, "bias", bias, (weight.shape[1] * groups,) if transposed else weight.shape[:1])
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.dtype != input.dtype:
            check_dtype(op, name, matmul_dtype(parameter), matmul_dtype(input))


def _as_images(rank: int, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """With a batch, and at least two sides."""
    x = input if input.dim() == rank + 2 else input.unsqueeze(0)
    return (x, weight) if rank > 1 else (x.unsqueeze(2), weight.unsqueeze(2))


@by_signature
def conv_options(
    input: Tensor, weight: Tensor, bias: Tensor | None, rank: int, with_moments: bool, *geometry: Any
) -> layer.Options:
    """Checks a call. An output padding, rather than None, makes it transposed."""
    stride, padding, dilation, groups, output_padding = geometry
    transposed = output_padding is not None
    op = f"conv{'_transpose' if transposed else ''}{rank}d"
    _check_operands(op, rank, input, weight, bias, groups, transposed)
    x, weight = _as_images(rank, input, weight)
    channels_last = rank > 1 and (suggests_channels_last(x) or suggests_channels_last(weight))
    steps, gaps = _per_side(op, "stride", stride, rank, 1), _per_side(op, "dilation", dilation, rank, 1)
    if transposed:
        margins = _transposed_margins(op, padding, output_padding, rank, steps, gaps)
    else:
        margins = _margins(op, padding, rank, weight, steps, gaps)
    flat_margins = [margin for pair in margins[::-1] for margin in pair]
    with_moments = with_moments and _takes_moments(weight, groups)
    options = layer.Options(with_moments, steps, flat_margins, gaps, int(groups), channels_last, transposed)

    sides = output_shape(x, weight, *options[1:])[2:]
    if any([side < 1 for side in sides]):
        needed = "leave an output once it is cropped" if transposed else "are no shorter than the dilated kernel"
        raise shape_error(op, "input", input, f"sides that{' ' if transposed else ', once padded, '}{needed}")
    unpadded = sides if transposed else x.shape[2:]
    if any([unpadded[i] + 2 * max(pair) >= _LONGEST_SIDE for i, pair in enumerate(margins)]):
        raise shape_error(op, "input", input, "sides that, once padded, are below 2^30")
    return options


def _takes_moments(weight: Tensor, groups: int) -> bool:
    """The depthwise kernel has none, and narrow groups are faster merged, which rules them out."""
    width = max(weight.shape[0] // groups, weight.shape[1])
    return bool(groups == 1 or width > (1 if groups == 2 else _WIDEST_MERGED_GROUP))


def _convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, rank: int, with_moments: bool, *geometry: Any
) -> tuple[Tensor, Tensor | None]:
    options = conv_options(input, weight, bias, rank, with_moments, *geometry)
    x, weight = _as_images(rank, input, weight)
    y, *moments = layer.convolution(x, None, Parameters(weight, bias), options, matmul_dtype(x))
    y = y.squeeze(2) if rank == 1 else y
    return y if input.dim() == rank + 2 else y.squeeze(0), moments[0] if moments else None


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
    return _convolution(input, weight, bias, 1, False, stride, padding, dilation, groups, None)[0]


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
    return _convolution(input, weight, bias, 2, False, stride, padding, dilation, groups, None)[0]


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv3d`. The result is channels-last, the fastest layout, if the input or weight is."""
    return _convolution(input, weight, bias, 3, False, stride, padding, dilation, groups, None)[0]


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides = 0,
    output_padding: Sides = 0,
    groups: int = 1,
    dilation: Sides = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose1d`."""
    return _convolution(input, weight, bias, 1, False, stride, padding, dilation, groups, output_padding or 0)[0]


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides = 0,
    output_padding: Sides = 0,
    groups: int = 1,
    dilation: Sides = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`."""
    return _convolution(input, weight, bias, 2, False, stride, padding, dilation, groups, output_padding or 0)[0]


def conv2d_with_moments(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sides,
    padding: Sides | str,
    dilation: Sides,
    groups: int,
) -> tuple[Tensor, Tensor | None]:
    """`conv2d`, and the statistics of its rounded output that batch norm needs, as [parts, 3, out_channels].

    The parts divide the pixels, and each holds a count, which may be 0, a mean, and the sum of squared deviations
    from that mean. They have no gradient. A layer with narrow groups, or a depthwise one, gives None.
    """
    return _convolution(input, weight, bias, 2, True, stride, padding, dilation, groups, None)
