"""The two orders of a [batch, channels, ...] tensor in memory, as in csrc/binding/channel_order.h."""

from collections.abc import Sequence

import torch
from torch import Tensor


def has_channels_last(x: Tensor) -> bool:
    """Also true of a slice of such a tensor, so that its results keep that order."""
    return bool(x.stride(1) == 1 and x.shape[1] > 1 and not x.is_contiguous())


def empty_in_order(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else range(len(shape))
    return torch.empty_permuted(shape, list(order), dtype=dtype or like.dtype, device=like.device)
