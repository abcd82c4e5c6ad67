"""Offsets that cut a list into consecutive spans, like the rows of a CSR matrix."""

import torch
from torch import Tensor

from fastops.ops.core.checks import check_indices, complaint, shape_error


def check_offsets(op: str, name: str, offsets: Tensor, items: Tensor) -> None:
    """All that can be checked without reading the values."""
    check_indices(op, name, offsets, items.device)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise shape_error(op, name, offsets, "one dimension, with a start for each span and then the end")
    if offsets.shape[0] == 1 and items.shape[0] > 0:
        raise shape_error(op, name, offsets, f"at least one span, to hold {items.shape[0]} items")


def span_of_each(op: str, offsets: Tensor, length: int) -> Tensor:
    """For plain implementations. Refuses the offsets on which a kernel would trap."""
    sizes = offsets.diff()
    if offsets[0] != 0 or offsets[-1] != length or (offsets < 0).any() or (sizes < 0).any():
        raise IndexError(complaint(op, "an offset", "out of range", f"offsets that rise from 0 to {length}"))
    return torch.repeat_interleave(sizes.long())
