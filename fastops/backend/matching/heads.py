"""Brings attention's operands, of any rank and broadcast, to [batch, heads, rows, columns], with each key head once."""

import math
from typing import Any

import torch
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.values import NoGain, holds, same, shape


def _unrepeated(graph: Graph, x: Any, heads: int) -> Any:
    """`x` with each of its heads once, if they come in runs of copies along that dimension."""
    op, args = graph.op(x), x.args
    if op in ("permute", "cast", "contiguous"):
        inner = _unrepeated(graph, args[0], args[1][heads] if op == "permute" else heads)
        return inner and graph.call(op, inner, *args[1:])
    if op == "repeat_interleave":
        return args[0] if args[2] == heads else None
    if op == "reshape" and (copies := graph.match(args[0], "expand")):
        sizes, runs = shape(x), shape(args[0])[heads : heads + 2]
        before, after = sizes[:heads], sizes[heads + 1 :]
        if same(shape(args[0]), (*before, *runs, *after)) and same(shape(copies[0]), (*before, runs[0], 1, *after)):
            return graph.reshaped(copies[0], (*before, runs[0], *after))
    return None


def in_four_dims(graph: Graph, x: Any, leading: tuple[Any, ...]) -> Any:
    """As [batch, heads, rows, columns]. `leading` is the result's sizes before its last two. Sizes of 1 stay so."""
    sizes = (1,) * (len(leading) + 2 - len(shape(x))) + shape(x)
    if len(leading) < 2:
        return graph.reshaped(x, (*(sizes[:-2] or (1,)), 1, *sizes[-2:]))
    x = graph.reshaped(x, sizes)
    if len(leading) == 2:
        return x
    if not all(holds(size == 1) for size in sizes[:-3]):
        x = graph.call("expand", x, (*leading[:-1], *sizes[-3:]))
    return graph.reshaped(x, (math.prod(shape(x)[:-3]), *sizes[-3:]))


def by_head(graph: Graph, tensors: Any, leading: tuple[Any, ...], to: torch.dtype) -> list[Any]:
    """Queries, keys and values, as [batch, heads, length, size]."""
    q, k, v = [in_four_dims(graph, x, leading) for x in tensors]
    batch, heads = (math.prod(leading[:-1]), leading[-1]) if len(leading) > 1 else (math.prod(leading), 1)
    once = [_unrepeated(graph, x, 1) or x for x in (k, v)]
    k, v = once if holds(shape(once[0])[1] == shape(once[1])[1]) else (k, v)
    kv_heads = shape(k)[1] if holds(shape(k)[1] == shape(v)[1]) else heads
    counts = (heads, kv_heads, kv_heads)
    q, k, v = [
        graph.call("expand", graph.cast(x, to), (batch, count, *shape(x)[2:]))
        for x, count in zip((q, k, v), counts, strict=True)
    ]
    gains.check_dtype(q)
    widest = 256 if to == torch.float32 else 512
    if gains.is_cuda(q) and not all(gains.has_whole_vectors(x) and holds(shape(x)[3] <= widest) for x in (q, v)):
        raise NoGain("heads of this size do not run on tensor cores")
    return [q, k, v]


def beside(graph: Graph, x: Any, like: Node, leading: tuple[Any, ...]) -> Any:
    """An operand of `like`, for a softmax whose leading sizes are a reshape of those."""
    if same(shape(like)[:-2], leading):
        return x
    last = (1, 1, *shape(x))[-2:]
    if all(holds(size == 1) for size in shape(x)[:-2]):
        return graph.reshaped(x, last)
    return graph.reshaped(graph.call("expand", x, (*shape(like)[:-2], *last)), (*leading, *last))
