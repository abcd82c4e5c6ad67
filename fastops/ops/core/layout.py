"""How bindings lay out their results, for the fakes to match."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastops.ops.core.torch_internals import is_non_overlapping_and_dense


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Keeps the strides of a permuted dense tensor, such as a channels-last one; otherwise contiguous."""
    if x.is_contiguous() or not is_non_overlapping_and_dense(x):
        return x.new_empty(x.shape, dtype=dtype)
    return x.new_empty_strided(x.shape, x.stride(), dtype=dtype)


def in_memory_order(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """An elementwise `function` of tensors of one shape, whose result has its dimensions in the order of `x`'s strides.

    torch's has, even if `x` has gaps, and a caller may permute it back and view it. A compiler chooses for itself.
    """
    if torch.compiler.is_compiling() or x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return function(x, *others)
    order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
    if order == sorted(order) or 0 in x.stride():
        return function(x, *others)
    result = function(*[each.permute(order) for each in (x, *others)])
    return result.permute([order.index(dim) for dim in range(x.dim())])


def empty_if(wanted: bool, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A `Tensor` result that is not wanted has no elements."""
    return like.new_empty(shape if wanted else (0,), dtype=dtype)


def maybe_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor | None:
    """A `Tensor?` result that the caller asks for by naming its dtype."""
    return None if dtype is None else like.new_empty(shape, dtype=dtype)


def suggests_channels_last(x: Tensor) -> bool:
    """torch's rule: strides grow from the channels over the sides to the images, and a tie means contiguous."""
    if x.dim() not in (4, 5):
        return False
    shape, strides = x.shape, x.stride()
    reach = strides[1]
    for dim in (1, *range(x.dim() - 1, 1, -1)):
        if strides[dim] < reach:
            return False
        reach = strides[dim] * shape[dim]
    return bool(shape[0] != 0 and 0 < strides[1] < reach <= strides[0])
