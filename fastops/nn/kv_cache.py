"""What decoding remembers of earlier tokens."""

import torch
from torch import Tensor

from fastops.ops.attention import append_to_cache_
from fastops.ops.core.checks import check_dtype, check_floats, check_shape, complaint, shape_error

_OP = "nn.KVCache"


class KVCache:
    """One layer's `keys` and `values`, as [batch, capacity, heads, head size], and how many each row holds.

    The first `append` sets the sizes, dtype and device. `lengths` stays on that device, so a captured step of decoding
    moves on with each replay.
    """

    keys: Tensor
    values: Tensor
    lengths: Tensor

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(complaint(_OP, "capacity", capacity, "a positive integer"))
        self.capacity = capacity
        self._is_allocated = False

    def append(self, k: Tensor, v: Tensor) -> None:
        """Adds [batch, length, heads, head size] tensors to the end of each row."""
        check_floats(_OP, 2, k=k, v=v)
        if k.dim() != 4 or k.shape[1] > self.capacity:
            raise shape_error(_OP, "k", k, f"[batch, a length up to {self.capacity}, heads, head size]")
        check_shape(_OP, "v", v, (*k.shape[:3], v.shape[-1]))
        check_dtype(_OP, "v", v.dtype, k.dtype)
        if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
            raise RuntimeError(f"fastops.{_OP}: no gradient flows through a cache; decode under torch.no_grad()")
        if not self._is_allocated:
            self.keys, self.values = (x.new_empty(len(x), self.capacity, *x.shape[2:]) for x in (k, v))
            self.lengths, self._is_allocated = k.new_zeros(len(k), dtype=torch.int32), True
        check_floats(_OP, cache=self.keys, k=k)
        check_dtype(_OP, "k", k.dtype, self.keys.dtype)
        for name, fresh, stored in (("k", k, self.keys), ("v", v, self.values)):
            check_shape(_OP, name, fresh, (len(stored), k.shape[1], *stored.shape[2:]))
        append_to_cache_(self.keys, self.values, self.lengths, k, v)

    def next_positions(self, count: int) -> Tensor | None:
        """Those of the next tokens, as [batch, count]; or None before the first, when they count from zero."""
        if not self._is_allocated:
            return None
        return self.lengths[:, None] + torch.arange(count, device=self.lengths.device)

    def clear(self) -> None:
        """Keeps the memory, so a captured step stays valid."""
        if self._is_allocated:
            self.lengths.zero_()
