"""The two orders of a [batch, channels, ...] tensor in memory, as in csrc/binding/channel_order.h."""

from collections.abc import Sequence

import torch
from torch import Tensor


def has_channels_last(x: Tensor) -> bool:
    """As torch judges it: images or volumes, perhaps with gaps, whose strides grow from channels to the batch."""
    if x.dim() not in (4, 5) or x.shape[1] <= 1 or x.stride(1) == 0 or x.is_contiguous():
        return False
    stride = x.stride(1)
    for dim in (*range(x.dim() - 1, 1, -1), 0):
        if x.shape[dim] > 1:
            if x.stride(dim) < stride:
                return False
            stride = x.stride(dim)
    return True


def empty_in_order(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else range(len(shape))
    return torch.empty_permuted(shape, list(order), dtype=dtype or like.dtype, device=like.device)
