"""The pre-norm transformer block."""

import math
from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.attention import SelfAttention
from fastops.nn.block_call import call_as_one
from fastops.nn.drop_in import LayerNorm, RMSNorm
from fastops.nn.feed_forward import MLP, GatedMLP
from fastops.ops.core.checks import check_choice
from fastops.ops.core.dtypes import matmul_dtype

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
        if results := call_as_one(self, x, update, attention_options):
            x, update = results
        else:
            normed, x = add_and_norm(self.attention_norm, update, x)
            normed, x = add_and_norm(self.mlp_norm, self._drop(self.attention(normed, **attention_options)), x)
            update = self._drop(self.mlp(normed))
        assert update is not None
        return (x, update) if defer_add else F.add(x, update)

    def _drop(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.dropout, self.training) if self.dropout else branch
