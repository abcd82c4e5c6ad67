"""Self-attention."""

from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.drop_in import Linear
from fastops.nn.fusable import fusable
from fastops.nn.kv_cache import KVCache
from fastops.nn.rotary import RotaryEmbedding
from fastops.ops.core.checks import complaint, shape_error


@fusable
class SelfAttention(nn.Module):
    """Multi-head self-attention on [batch, length, width], with one projection for Q, K and V."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        causal: bool = False,
        window: int | tuple[int | None, int | None] | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        rotary: RotaryEmbedding | None = None,
    ) -> None:
        super().__init__()
        kv_heads = heads if kv_heads is None else kv_heads
        if heads < 1 or width % heads:
            raise ValueError(complaint("nn.SelfAttention", "heads", heads, f"a divisor of the width, {width}"))
        if kv_heads < 1 or heads % kv_heads:
            raise ValueError(complaint("nn.SelfAttention", "kv_heads", kv_heads, f"a divisor of heads, {heads}"))
        if not 0 <= dropout <= 1:
            raise ValueError(complaint("nn.SelfAttention", "dropout", dropout, "0 to 1"))
        self.heads, self.kv_heads, self.head_size, self.causal = heads, kv_heads, width // heads, causal
        self.window, self.dropout = window, dropout
        self.qkv = Linear(width, (heads + 2 * kv_heads) * self.head_size, bias)
        self.out = Linear(width, width, bias)
        self.rotary = rotary

    def forward(
        self, x: Tensor, *, positions: Tensor | None = None, cache: KVCache | None = None, **options: Any
    ) -> Tensor:
        """`positions` are for `rotary`. With a `cache`, `x` continues what it holds. Masks and other `options` go to
        `flash_attention`.
        """
        if x.dim() != 3:
            raise shape_error("nn.SelfAttention", "x", x, "[batch, length, width]")
        qkv = self.qkv(x).view(x.shape[0], x.shape[1], self.heads + 2 * self.kv_heads, self.head_size)
        if self.rotary is not None:
            if positions is None and cache is not None:
                positions = cache.next_positions(x.shape[1])
            qkv = self.rotary(qkv, positions=positions, heads=self.heads + self.kv_heads)
        options = self._flash_options(options)
        if cache is None:
            mixed = F.packed_flash_attention(qkv, kv_heads=self.kv_heads, **options)
        else:
            q, k, v = qkv.split_with_sizes([self.heads, self.kv_heads, self.kv_heads], 2)
            cache.append(k, v)
            mixed = F.flash_attention(q, cache.keys, cache.values, key_lengths=cache.lengths, **options)
        return self.out(mixed.flatten(2))

    def _flash_options(self, given: dict[str, Any]) -> dict[str, Any]:
        dropout_p = self.dropout if self.training else 0.0
        return {"causal": self.causal, "window": self.window, "dropout_p": dropout_p, **given}
