"""The pre-norm transformer block."""

import math
from itertools import chain
from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.attention import SelfAttention
from fastops.nn.drop_in import LayerNorm, Linear, RMSNorm
from fastops.nn.feed_forward import MLP, GatedMLP
from fastops.nn.fusable import are_trained_as, is_plain, may_fuse
from fastops.nn.rotary import RotaryEmbedding
from fastops.ops.attention.options import MAX_HEAD_SIZE
from fastops.ops.blocks.transformer_block import FastopsTransformerBlock, Settings
from fastops.ops.core.checks import check_choice
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.elementwise.fork import adds_own_gradients

NORMS = {"gpt2": LayerNorm, "llama": RMSNorm}


def add_and_norm(norm: nn.Module, update: Tensor | None, stream: Tensor) -> tuple[Tensor, Tensor]:
    """Adds a branch's result to the residual stream, and normalises that for the next product."""
    dtype = matmul_dtype(stream)
    if update is None:
        return norm(stream, out_dtype=dtype), stream
    return norm(update, residual=stream, out_dtype=dtype)


class TransformerBlock(nn.Module):
    """`x += attention(norm(x))`, then `x += mlp(norm(x))`, on [batch, length, width].

    style="gpt2" has LayerNorm, a GELU MLP and biases. style="llama" has RMSNorm, a SwiGLU MLP and no biases.
    `mlp_width` defaults to 4 * width, or for Llama to 8/3 * width rounded up to 64. `dropout` acts on the attention's
    weights and on both branches. Other options go to `SelfAttention`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        style: str = "gpt2",
        mlp_width: int | None = None,
        norm_eps: float = 1e-5,
        dropout: float = 0.0,
        **attention_options: Any,
    ) -> None:
        super().__init__()
        check_choice("nn.TransformerBlock", "style", style, tuple(NORMS))
        is_llama, self.dropout = style == "llama", dropout
        if mlp_width is None:
            mlp_width = math.ceil(width * 8 / 3 / 64) * 64 if is_llama else 4 * width
        self.attention_norm = NORMS[style](width, eps=norm_eps)
        self.attention = SelfAttention(width, heads, **{"bias": not is_llama, "dropout": dropout, **attention_options})
        self.mlp_norm = NORMS[style](width, eps=norm_eps)
        self.mlp = GatedMLP(width, mlp_width) if is_llama else MLP(width, mlp_width)

    def forward(
        self, x: Tensor, *, update: Tensor | None = None, defer_add: bool = False, **attention_options: Any
    ) -> Any:
        """With `defer_add`, returns the stream and the MLP's result unadded. Given that as its `update`, the next block
        adds it in the same pass as its norm.
        """
        is_usual = all([value is None and name in ("positions", "cache") for name, value in attention_options.items()])
        if whole := is_usual and self._as_one_node(x, update):
            x, update = FastopsTransformerBlock.apply(x, update, *whole)
        else:
            normed, x = add_and_norm(self.attention_norm, update, x)
            normed, x = add_and_norm(self.mlp_norm, self._drop(self.attention(normed, **attention_options)), x)
            update = self._drop(self.mlp(normed))
        assert update is not None
        return (x, update) if defer_add else F.add(x, update)

    def _as_one_node(self, x: Tensor, update: Tensor | None) -> list[Any] | None:
        """The settings and the parameters, for the usual training call."""
        attention, mlp, norms = self.attention, self.mlp, (self.attention_norm, self.mlp_norm)
        if not (adds_own_gradients() and is_plain(x) and x.dim() == 3 and x.numel() > 0):
            return None
        dtype, is_gpt2 = matmul_dtype(x), type(mlp) is MLP
        if update is not None and not (is_plain(update) and (update.shape, update.dtype) == (x.shape, dtype)):
            return None
        halves = [(attention, SelfAttention), (mlp, MLP if is_gpt2 else GatedMLP)]
        if not may_fuse(self, halves + [(norm, LayerNorm if is_gpt2 else RMSNorm) for norm in norms]):
            return None
        linears: list[Any] = [attention.qkv, attention.out, mlp.down, *([mlp.up] if is_gpt2 else [mlp.gate, mlp.up])]
        rotation, rotary, length = None, attention.rotary, x.shape[1]
        rotaries = [] if rotary is None else [(rotary, RotaryEmbedding)]
        if not may_fuse(self, [*[(layer, Linear) for layer in linears], *rotaries]):
            return None
        if None in (norms[0].eps, norms[1].eps) or attention.head_size > MAX_HEAD_SIZE:
            return None
        if (self.training and self.dropout) or (attention.training and attention.dropout):
            return None

        weights = [layer.weight for layer in (*norms, *linears)]
        biases = [layer.bias if is_gpt2 else None for layer in norms] + [layer.bias for layer in linears]
        if not is_gpt2 and any([bias is not None for bias in biases]):
            return None
        is_trained = are_trained_as(weights + biases if is_gpt2 else weights, dtype, x.device)
        if not (is_trained and weights[0].dtype == x.dtype and weights[0].shape == x.shape[2:]):
            return None
        if rotary is not None:
            if length > rotary.max_length or rotary.size > attention.head_size:
                return None
            tables = rotary.cos[None, :length], rotary.sin[None, :length]
            rotation = (*tables, attention.heads + attention.kv_heads, rotary.interleaved)
        eps, heads = (norms[0].eps, norms[1].eps), (attention.heads, attention.kv_heads)
        settings = Settings(dtype, is_gpt2, eps, *heads, attention.causal, attention.window, rotation, mlp.activation)
        return [settings, *chain(*zip(weights, biases, strict=True))]

    def _drop(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.dropout, self.training) if self.dropout else branch
