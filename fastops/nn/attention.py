"""Self-attention, and rotary positions for it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.drop_in import Linear
from fastops.ops.checks import complaint
from fastops.ops.dtypes import accumulator


class RotaryEmbedding(nn.Module):
    """Rotates the first `size` columns of [batch, length, heads, head size] by position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, size: int, max_length: int, *, base: float = 10000.0, interleaved: bool = False) -> None:
        super().__init__()
        if size <= 0 or size % 2:
            raise ValueError(complaint("nn.RotaryEmbedding", "size", size, "a positive even number"))
        self.size, self.max_length, self.base, self.interleaved = size, max_length, base, interleaved
        self._make_tables(torch.get_default_device(), torch.get_default_dtype())

    def forward(self, x: Tensor, *, start: int = 0, heads: int | None = None) -> Tensor:
        """`start` is the first row's position. With `heads`, only that many heads are rotated."""
        stop = start + x.shape[1]
        if start < 0 or stop > self.max_length:
            raise ValueError(
                complaint(
                    "nn.RotaryEmbedding", "the range of positions", (start, stop), f"one within {self.max_length}"
                )
            )
        return F.rope(x, self.cos[start:stop], self.sin[start:stop], interleaved=self.interleaved, heads=heads)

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


class SelfAttention(nn.Module):
    """Multi-head self-attention on [batch, length, width], with one projection for Q, K and V."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        causal: bool = False,
        bias: bool = True,
        rotary: RotaryEmbedding | None = None,
    ) -> None:
        super().__init__()
        kv_heads = heads if kv_heads is None else kv_heads
        if heads < 1 or width % heads:
            raise ValueError(complaint("nn.SelfAttention", "heads", heads, f"a divisor of the width, {width}"))
        if kv_heads < 1 or heads % kv_heads:
            raise ValueError(complaint("nn.SelfAttention", "kv_heads", kv_heads, f"a divisor of heads, {heads}"))
        self.heads, self.kv_heads, self.head_size, self.causal = heads, kv_heads, width // heads, causal
        self.qkv = Linear(width, (heads + 2 * kv_heads) * self.head_size, bias)
        self.out = Linear(width, width, bias)
        self.rotary = rotary

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (self.heads + 2 * self.kv_heads, self.head_size))
        if self.rotary is not None:
            qkv = self.rotary(qkv, heads=self.heads + self.kv_heads)
        return self.out(F.packed_flash_attention(qkv, kv_heads=self.kv_heads, causal=self.causal).flatten(2))
