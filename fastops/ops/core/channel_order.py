"""The two orders of a [batch, channels, ...] tensor in memory, as in csrc/binding/channel_order.h."""

from collections.abc import Sequence

import torch
from torch import Tensor


def has_channels_last(x: Tensor) -> bool:
    """As torch judges it: images or volumes, perhaps with gaps, whose strides grow from channels to the batch."""
    shape = x.shape
    if len(shape) not in (4, 5) or shape[1] <= 1 or x.is_contiguous():
        return False
    strides = x.stride()
    stride = strides[1]
    for dim in (3, 2, 0) if len(shape) == 4 else (4, 3, 2, 0):
        if shape[dim] > 1:
            if strides[dim] < stride:
                return False
            stride = strides[dim]
    return bool(strides[1] != 0)


def empty_in_order(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else range(len(shape))
    return torch.empty_permuted(shape, list(order), dtype=dtype or like.dtype, device=like.device)
