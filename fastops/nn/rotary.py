"""Rotary positions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.fusable import fusable
from fastops.ops.core.checks import complaint
from fastops.ops.core.dtypes import accumulator


@fusable
class RotaryEmbedding(nn.Module):
    """Rotates the first `size` columns of [batch, length, heads, head size] by position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, size: int, max_length: int, *, base: float = 10000.0, interleaved: bool = False) -> None:
        super().__init__()
        if size <= 0 or size % 2:
            raise ValueError(complaint("nn.RotaryEmbedding", "size", size, "a positive even number"))
        if not base > 0:  # The tables would hold NaN.
            raise ValueError(complaint("nn.RotaryEmbedding", "base", base, "a positive number"))
        if max_length < 0:
            raise ValueError(complaint("nn.RotaryEmbedding", "max_length", max_length, "a count of positions"))
        self.size, self.max_length, self.base, self.interleaved = size, max_length, base, interleaved
        self._make_tables(torch.get_default_device(), torch.get_default_dtype())

    def forward(
        self, x: Tensor, *, start: int = 0, positions: Tensor | None = None, heads: int | None = None
    ) -> Tensor:
        """Positions count from `start`, or are given as [length] or [batch, length].

        With `heads`, only that many heads are rotated.
        """
        return F.rope(x, *self._tables(x.shape[1], start, positions), interleaved=self.interleaved, heads=heads)

    def _tables(self, length: int, start: int = 0, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The cosines and sines that `forward` would use."""
        op, stop = "nn.RotaryEmbedding", start + length
        if positions is not None:
            if start:
                raise ValueError(complaint(op, "start", start, "0 beside positions"))
            return F.embedding(positions, self.cos), F.embedding(positions, self.sin)
        if start < 0 or stop > self.max_length:
            raise ValueError(complaint(op, "the range of positions", (start, stop), f"one within {self.max_length}"))
        return self.cos[start:stop], self.sin[start:stop]

    def _make_tables(self, device: torch.device, dtype: torch.dtype) -> None:
        exponents = torch.arange(0, self.size, 2, dtype=torch.float64, device="cpu") / self.size
        angles = torch.arange(self.max_length, dtype=torch.float64, device="cpu")[:, None] * self.base**-exponents
        self.register_buffer("cos", angles.cos().to(device, accumulator(dtype)), persistent=False)
        self.register_buffer("sin", angles.sin().to(device, accumulator(dtype)), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryEmbedding":
        # The tables are made again, so that .bfloat16() does not round them, nor .to_empty() lose them.
        moved = fn(self.cos)
        if moved is not self.cos:
            self._make_tables(moved.device, moved.dtype)
        return self
