"""A transformer's branches, as the other rewrites have left them, for the two that make blocks of them.

A branch is found from its end. Nothing else may read what lies between that and its input.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.rewrites.attention import keywords
from fastops.backend.rewrites.linear import linear
from fastops.backend.rewrites.mlp import mlp
from fastops.backend.rewrites.qkv import packed_attention
from fastops.backend.rewrites.stacked import checked_rope, stacked
from fastops.backend.values import fixed, same, shape
from fastops.ops.attention.arguments import flash_options
from fastops.ops.core.layer import Parameters
from fastops.ops.layers import attention


class Branch(NamedTuple):
    input: Any
    layers: list[Any]  # For attention, those of QKV and then the last.
    settings: Any  # an MLP's activation; or RoPE, the heads, and attention's settings
    dropout: float  # of its result


def _only(graph: Graph, node: Any, op: Any) -> Any:
    """Its arguments, if it is this op and has one use."""
    return node.args if graph.op(node) == op and len(node.users) == 1 else None


def _before_dropout(graph: Graph, node: Node) -> tuple[Any, float]:
    x, rate = graph.match(node, "dropout") or (node, 0.0)
    return x if x is node or len(x.users) == 1 else None, fixed(rate)


def _unreshaped(graph: Graph, node: Any) -> Any:
    """From before a reshape that keeps the batch and the length apart."""
    (x, _) = _only(graph, node, "reshape") or (node, None)
    return x if same(shape(x)[:2], shape(node)[:2]) else node


def mlp_branch(graph: Graph, end: Node) -> Branch | None:
    node, rate = _before_dropout(graph, end)
    x, layers, activation, residual = graph.match(node, mlp) or (None, [], None, None)
    return Branch(x, layers, activation, rate) if x and not residual else None


def attention_branch(graph: Graph, end: Node) -> Branch | None:
    node, rate = _before_dropout(graph, end)
    if not (last := graph.match(node, linear)) or any(last[3:]) or len(shape(node)) != 3:
        return None
    if not (attended := _only(graph, _unreshaped(graph, last[0]), packed_attention)):
        return None
    packed, kv_heads, settings = attended
    projection = _unreshaped(graph, packed)
    if (first := _only(graph, projection, linear)) and not any(first[3:]):
        x, layers, rope = first[0], [first[1:3]], ()
    else:
        x, layers, rope = _only(graph, projection, stacked) or (None, [], ())
    if not x or len(shape(x)) != 3:
        return None
    return Branch(x, [*layers, last[1:3]], (rope, shape(packed)[2], kv_heads, shape(packed)[3], settings), rate)


def results_of(call: Node) -> dict[Any, Node]:
    """Of a call that gives several, by their places."""
    return {item.args[1]: item for item in call.users}


def mlp_weights(layers: list[Any]) -> list[Any]:
    return [None] * (3 - len(layers)) + [Parameters(*layer) for layer in layers]


def attention_weights(layers: list[Any]) -> list[Any]:
    """A block takes QKV as one layer."""
    *first, last = layers
    if len(first) > 1:
        first = [[None if parts[0] is None else torch.cat(parts) for parts in zip(*first, strict=True)]]
    return [Parameters(*first[0]), Parameters(*last)]


def attention_options(x: Tensor, dtype: torch.dtype, settings: Any) -> tuple[Any, attention.Options]:
    """With the RoPE before it."""
    rope, heads, kv_heads, size, masks = settings
    batch, length, _ = x.shape
    scores = flash_options("backend", x, dtype, (batch, heads - 2 * kv_heads, length, length), size, **keywords(masks))
    return checked_rope(rope, x, dtype), attention.Options(kv_heads, size, scores)
