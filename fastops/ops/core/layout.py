"""How bindings lay out their results, for the fakes to match."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Keeps the strides of a permuted dense tensor, such as a channels-last one; otherwise contiguous."""
    if x.is_contiguous() or not is_non_overlapping_and_dense_or_false(x):
        return x.new_empty(x.shape, dtype=dtype)
    return x.new_empty_strided(x.shape, x.stride(), dtype=dtype)


def empty_if(wanted: bool, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Schemas have a fixed number of results, so one that is not wanted has no elements."""
    return like.new_empty(shape if wanted else (0,), dtype=dtype)


def optional_output(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    """A result that the caller asks for by naming its dtype."""
    return empty_if(dtype is not None, like, shape, dtype or torch.float32)
