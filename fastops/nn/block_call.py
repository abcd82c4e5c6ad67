"""Gathers the parameters and the options of a TransformerBlock's layers, and runs them as one block."""

from typing import Any

import torch
from torch import Tensor

from fastops.nn.attention import SelfAttention
from fastops.nn.drop_in import LayerNorm, Linear, RMSNorm
from fastops.nn.fallback import say_once
from fastops.nn.feed_forward import MLP, GatedMLP
from fastops.nn.fusable import ONE_BY_ONE, is_plain, may_fuse, parameters_of
from fastops.nn.rotary import RotaryEmbedding
from fastops.ops.attention import options as scores
from fastops.ops.attention.arguments import flash_options
from fastops.ops.attention.flash import as_one_row
from fastops.ops.blocks.transformer_block import Options, Weights, transformer_block
from fastops.ops.core.dtypes import accumulator, castable_to, matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.random import draw_seed
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.layers import attention as attention_layer
from fastops.ops.layers import mlp as mlp_layer
from fastops.ops.layers import norm as norm_layer
from fastops.ops.layers.dropout import Dropout
from fastops.ops.layers.linear_rope import Rope
from fastops.ops.rows.rope import checked_tables

_NO_ROPE, _NO_DROPOUT = Rope(), Dropout()


def call_as_one(block: Any, x: Tensor, update: Tensor | None, given: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The stream and the update. None leaves the call to the layers, which take a cache, and explain a wrong input."""
    if given.get("cache") is not None or not (is_plain(x) and x.dim() == 3 and x.numel() > 0):
        return None
    dtype = matmul_dtype(x)
    if update is not None and not (is_plain(update) and update.shape == x.shape and update.dtype in (dtype, x.dtype)):
        return None
    held = block._modules  # Attributes would take longer than all the checks.
    first, attention, second, mlp = held["attention_norm"], held["attention"], held["mlp_norm"], held["mlp"]
    parameters = _parameters(block, first, attention, second, mlp)
    if parameters is None:
        return None
    if not are_usual(parameters, x, dtype) or attention.head_size > scores.MAX_HEAD_SIZE:
        say_once(block, ONE_BY_ONE, "its parameters have unusual shapes or dtypes")
        return None
    if mlp.activation not in ACTIVATIONS or not 0 <= block.dropout <= 1 or "return_lse" in given or "sinks" in given:
        return None

    rope, checked = _rope(attention, x, dtype, given.get("positions")), _scores(attention, x, dtype, given)
    shape, is_varlen = x.shape, checked.query_starts is not None and x.shape[0] != 1
    if is_varlen:  # Its boundaries count through all rows.
        if rope.cos is not None and rope.sin is not None:
            cos, sin = [as_one_row(table.expand(shape[0], -1, -1)) for table in (rope.cos, rope.sin)]
            rope = rope._replace(cos=cos, sin=sin)
        x, update = as_one_row(x), None if update is None else as_one_row(update)
    rate = block.dropout if block.training else 0.0
    options = Options(
        norm_options(first, type(first) is not RMSNorm, dtype),
        rope,
        attention_layer.Options(attention.kv_heads, attention.head_size, scores.Options(None, *checked[1:])),
        branch_dropout(rate, x),
        norm_options(second, type(second) is not RMSNorm, dtype),
        mlp_layer.Options(mlp.activation, dtype),
        branch_dropout(rate, x),
    )
    weights = Weights(parameters[0], parameters[1], Parameters(checked.bias), *parameters[2:])
    stream, branch = transformer_block(x, update, weights, options)[:2]
    return (stream.view(shape), branch.view(shape)) if is_varlen else (stream, branch)


def _parameters(block: Any, first: Any, attention: Any, second: Any, mlp: Any) -> list[Any] | None:
    """Of the two norms and the five linear layers, unless any of these must be called."""
    is_gated = type(mlp) is GatedMLP
    norms = [(norm, RMSNorm if type(norm) is RMSNorm else LayerNorm) for norm in (first, second)]
    if not may_fuse(block, [(attention, SelfAttention), (mlp, GatedMLP if is_gated else MLP), *norms]):
        return None
    inner, last = attention._modules, mlp._modules
    linears = [inner["qkv"], inner["out"], last["gate"] if is_gated else None, last["up"], last["down"]]
    parts: list[Any] = [(layer, Linear) for layer in linears if layer is not None]
    if attention.rotary is not None:
        parts.append((attention.rotary, RotaryEmbedding))
    if not may_fuse(block, parts):
        return None
    return [None if layer is None else parameters_of(layer) for layer in (first, second, *linears)]


def are_usual(parameters: list[Any], x: Tensor, dtype: torch.dtype) -> bool:
    """The kernels check the sizes between one layer and the next."""
    width, norm_dtypes, layer_dtypes = x.shape[2:], (dtype, accumulator(dtype)), castable_to(x, dtype)
    for place, pair in enumerate(parameters):
        for tensor in pair or ():
            if tensor is not None and tensor.dtype not in (norm_dtypes if place < 2 else layer_dtypes):
                return False
    norms = [pair[0] is not None and pair[0].shape == width for pair in parameters[:2]]
    return all(norms) and x.dtype in norm_dtypes


def norm_options(norm: Any, centered: bool, dtype: torch.dtype) -> norm_layer.Options:
    eps = torch.finfo(accumulator(dtype)).eps if norm.eps is None else norm.eps
    return norm_layer.Options(centered, eps, "torch", dtype)


def branch_dropout(rate: float, x: Tensor) -> Dropout:
    return Dropout(draw_seed(x.device), rate) if rate else _NO_DROPOUT


def _rope(attention: Any, x: Tensor, dtype: torch.dtype, positions: Tensor | None) -> Rope:
    rotary, heads, size = attention.rotary, attention.heads + attention.kv_heads, attention.head_size
    if rotary is None:
        return _NO_ROPE
    cos, sin = rotary._tables(x.shape[1], 0, positions)
    cos, sin = checked_tables(cos, sin, (*x.shape[:2], heads, size), dtype)
    return Rope(cos, sin, heads, size, rotary.interleaved)


def _scores(attention: Any, x: Tensor, dtype: torch.dtype, given: dict[str, Any]) -> scores.Options:
    batch, length, _ = x.shape
    options = attention._flash_options({name: given[name] for name in given if name not in ("positions", "cache")})
    shape = (batch, attention.heads, length, length)
    return flash_options("nn.SelfAttention", x, dtype, shape, attention.head_size, **options)
