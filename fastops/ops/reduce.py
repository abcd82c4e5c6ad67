"""Sums, as the gradient of a broadcast needs them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastops.ops.copy import contiguous, to_dtype
from fastops.ops.dtypes import accumulator, widen
from fastops.ops.registry import kernel


@kernel("reduce", "(Tensor x, ScalarType dtype) -> Tensor")
def sum_middle(x: Tensor, dtype: torch.dtype) -> Tensor:
    return widen(x).sum(1)


@sum_middle.outputs
def _(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[2]), dtype=dtype)


def sum_to(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Undoes a broadcast from `shape`, rounding once."""
    padded = [1] * (x.dim() - len(shape)) + list(shape)
    summed = [dim for dim in range(x.dim()) if padded[dim] != x.shape[dim]]
    if not summed:
        return to_dtype(x, dtype).reshape(shape)
    assert accumulator(dtype) == accumulator(x.dtype)
    before = list(range(summed[0]))
    after = [dim for dim in range(summed[0], x.dim()) if dim not in summed]
    sizes = [math.prod(x.shape[dim] for dim in dims) for dims in (before, summed, after)]
    return sum_middle(contiguous(x.permute(*before, *summed, *after)).view(sizes), dtype).view(shape)
