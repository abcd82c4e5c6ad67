"""Attention whose queries, keys and values come from one input: one product, with RoPE in its epilogue, and attention on
its result as it is. Backward then writes one gradient, and nothing has to be joined.
"""

import itertools
from typing import Any

from torch import Tensor

from fastops import functional as F
from fastops.backend import gains
from fastops.backend.graph import Graph
from fastops.backend.rewrites.attention import attention, keywords
from fastops.backend.rewrites.rope import rope
from fastops.backend.rewrites.stacked import can_stack, stacked
from fastops.backend.values import dtype, holds, same, shape
from fastops.backend.views import View, consumers, view_of

OPS, KERNELS = (attention,), ("gemm", "attention", "rope")


def packed_attention(qkv: Tensor, kv_heads: int, settings: Any) -> Tensor:
    return F.packed_flash_attention(qkv, kv_heads=kv_heads, **keywords(settings))


def _is_heads(view: View, start: Any, width: Any) -> bool:
    """Whether it is [batch, length, heads, size] in rows of `width`, from column `start`."""
    batch, length, _, size = view.part.shape
    return holds(view.whole.numel() == batch * length * width) and view.has_layout(
        (length * width, width, size, 1), start
    )


def _rotations(graph: Graph, operands: Any) -> list[Any]:
    """The RoPE of the queries and that of the keys, if it is the same."""
    views = [view_of(graph, x, dtype(x)) for x in operands[:2]]
    first, second = [graph.match(view.root, rope) for view in views]
    is_same = first and second and first[1:] == second[1:] and views[0].root is not views[1].root
    return [view.root for view in views] if is_same and all(view.selects(...) for view in views) else []


def rewrite(graph: Graph, node: Any) -> Any:
    *operands, settings = node.args
    q, k, v = operands
    batch, length, heads, size = shape(q)
    if not same(shape(k), shape(v)) or not same(shape(k), (batch, length, shape(k)[2], size)):
        return None
    rotations = _rotations(graph, operands)
    views = [view_of(graph, x, dtype(q)) for x in [*[each.args[0] for each in rotations], *operands[len(rotations) :]]]
    roots: list[Any] = [view.root for view in views]
    counts = [heads, shape(k)[2], shape(k)[2]]
    widths = [count * size for count in counts]
    if any(dtype(root) != dtype(q) for root in roots):
        return None

    if len(set(roots)) == 1:
        starts = itertools.accumulate([0, *widths[:2]])
        fits = all(_is_heads(view, start, sum(widths)) for view, start in zip(views, starts, strict=True))
        layers = (
            roots[:1]
            if rotations and graph.op(roots[0]) == "linear" and same(shape(roots[0])[-1:], [sum(widths)])
            else []
        )
    else:
        layers = roots
        fits = len(set(roots)) == 3 and graph.op(min(roots)) == "linear"
        fits = fits and all(can_stack(graph, min(roots), root) for root in roots)
        fits = fits and all(
            _is_heads(view, 0, width) and holds(shape(view.root)[-1] == width)
            for view, width in zip(views, widths, strict=True)
        )
    # The values may also go elsewhere, as to a cache, and so may the rotated keys. They become slices.
    others = [
        root
        for root in roots[: len(rotations)]
        if layers and not consumers(graph, root, dtype(q)) <= {*rotations, node}
    ]
    if not fits or others:
        return None

    tables = rotations[0].args[1:4] if rotations else ()
    if layers:
        try:
            gains.check_product(layers[0])
        except gains.NoGain:
            return None  # The linear layers say why.
        x = graph.reshaped(layers[0].args[0], (batch, length, shape(layers[0].args[0])[-1]))
        options = (*tables[:2], sum(counts[:2]), size, tables[2]) if tables else ()
        packed = graph.call(stacked, x, [layer.args[1:] for layer in layers], options)
    else:
        packed = roots[0]
    packed = graph.reshaped(packed, (batch, length, sum(counts), size))
    if tables and not layers:
        packed = graph.call(rope, packed, *tables, sum(counts[:2]))

    replacements = {node: graph.call(packed_attention, packed, counts[1], settings)}
    olds = [*rotations, *roots[len(rotations) :]] if len(layers) == 3 else rotations
    for old, start, count in zip(olds, itertools.accumulate([0, *counts]), counts, strict=False):
        if consumers(graph, old, dtype(q)) != {node}:
            part = graph.call("index", packed, (slice(None), slice(None), slice(start, start + count), slice(None)))
            replacements[old] = graph.reshaped(part, shape(old))
    return replacements
