"""Runs the layers of another library's transformer as fused ops. The caller has shown that each is bare."""

from typing import Any, NamedTuple

from torch import Tensor

from fastops import functional as F
from fastops.nn.block_call import are_usual, branch_dropout, norm_options
from fastops.nn.fusable import parameters_of
from fastops.ops.attention import options as scores
from fastops.ops.attention.arguments import flash_options
from fastops.ops.blocks.transformer_block import Options, Weights, transformer_block
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.recipes import recipe_of
from fastops.ops.layers import attention as attention_layer
from fastops.ops.layers import mlp as mlp_layer
from fastops.ops.layers.linear_rope import Rope
from fastops.ops.matrix.mlp import mlp_of


class Attention(NamedTuple):
    qkv: Parameters
    out: Parameters
    heads: int
    head_size: int
    options: dict[str, Any]  # those of flash_attention


class FeedForward(NamedTuple):
    up: Parameters
    activation: str
    dropout: float  # of the hidden layer
    down: Parameters


class Branch(NamedTuple):
    """What lies before and after a sublayer."""

    norm: Any
    centered: bool
    dropout: float


def rate_of(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def feed_forward(x: Tensor, layers: FeedForward) -> Tensor:
    up: Any = layers.up
    down: Any = layers.down
    if not layers.dropout:
        return mlp_of(x, mlp_layer.Weights(None, up, down), layers.activation)
    hidden = F.linear(x, *up, activation=layers.activation, float8=recipe_of(up))
    return F.linear(F.dropout(hidden, layers.dropout), *down, float8=recipe_of(down))


def pre_norm_block(x: Tensor, first: Branch, attention: Attention, second: Branch, mlp: FeedForward) -> Tensor | None:
    """One node of autograd, on [batch, length, width]. None if that node cannot take these layers."""
    dtype = matmul_dtype(x)
    norms, linears = [parameters_of(first.norm), parameters_of(second.norm)], [attention.qkv, attention.out]
    if mlp.dropout or not are_usual([*norms, *linears, mlp.up, mlp.down], x, dtype):
        return None
    (batch, length, _), heads, size = x.shape, attention.heads, attention.head_size
    checked = flash_options("flash_attention", x, dtype, (batch, heads, length, length), size, **attention.options)
    options = Options(
        norm_options(first.norm, first.centered, dtype),
        Rope(),
        attention_layer.Options(heads, size, scores.Options(None, *checked[1:])),
        branch_dropout(first.dropout, x),
        norm_options(second.norm, second.centered, dtype),
        mlp_layer.Options(mlp.activation, dtype),
        branch_dropout(second.dropout, x),
    )
    weights = Weights(
        norms[0], norms[1], Parameters(checked.bias), attention.qkv, attention.out, None, mlp.up, mlp.down
    )
    stream, update = transformer_block(x, None, weights, options)[:2]
    return F.add(stream, update)
