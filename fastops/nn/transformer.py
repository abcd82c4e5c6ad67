"""The pre-norm transformer block."""

import math
from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.attention import SelfAttention
from fastops.nn.block_call import call_as_one
from fastops.nn.drop_in import LayerNorm, RMSNorm
from fastops.nn.feed_forward import MLP, GatedMLP
from fastops.nn.moe import MoE
from fastops.ops.core.checks import check_choice, complaint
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

    With `experts`, the MLP is a `MoE` of so many, each of `mlp_width`, which also takes `top_k` and `balancing_weight`.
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
        experts: int | None = None,
        top_k: int = 2,
        balancing_weight: float = 0.01,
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
        self.mlp: nn.Module
        if experts is None:
            self.mlp = GatedMLP(width, mlp_width) if is_llama else MLP(width, mlp_width)
        else:
            self.mlp = MoE(width, mlp_width, experts, top_k, balancing_weight=balancing_weight)

    def forward(
        self,
        x: Tensor,
        *,
        update: Tensor | None = None,
        defer_add: bool = False,
        return_balancing_loss: bool = False,
        **attention_options: Any,
    ) -> Any:
        """With `defer_add`, returns the stream and the MLP's result unadded. Given that as its `update`, the next block
        adds it in the same pass as its norm. A block with experts can return its balancing loss after these.
        """
        has_experts, losses = isinstance(self._modules["mlp"], MoE), []
        if return_balancing_loss and not has_experts:
            raise ValueError(complaint("nn.TransformerBlock", "return_balancing_loss", True, "False, without experts"))
        if not has_experts and (results := call_as_one(self, x, update, attention_options)):
            x, update = results
        else:
            normed, x = add_and_norm(self.attention_norm, update, x)
            normed, x = add_and_norm(self.mlp_norm, self._drop(self.attention(normed, **attention_options)), x)
            fed, *losses = self.mlp(normed, return_balancing_loss=True) if return_balancing_loss else [self.mlp(normed)]
            update = self._drop(fed)
        assert update is not None
        if defer_add:
            return x, update, *losses
        return (F.add(x, update), *losses) if losses else F.add(x, update)

    def _drop(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.dropout, self.training) if self.dropout else branch
