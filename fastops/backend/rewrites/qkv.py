"""Attention whose queries, keys and values come from one input: one product, with RoPE in its epilogue, and attention
on its result as it is. Backward then writes one gradient, and nothing has to be joined.
"""

import itertools
from typing import Any

from torch import Tensor

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.views import View, consumers, view_of
from fastops.backend.rewrites.attention import attention, keywords
from fastops.backend.rewrites.rope import rope
from fastops.backend.rewrites.stacked import can_stack, stacked
from fastops.backend.values import dtype, holds, same, shape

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
    views = [view_of(graph, x, dtype(x)) for x in operands]
    first, second = [graph.match(view.root, rope) for view in views]
    is_same = first and second and first[1:] == second[1:] and views[0].root is not views[1].root
    return [view.root for view in views] if is_same and all(view.selects(...) for view in views) else []


def _layers(graph: Graph, views: list[View], widths: list[Any], is_rotated: bool) -> list[Any] | None:
    """The linear layers to run as one. There are none if the heads are packed already, and need no epilogue."""
    roots = [view.root for view in views]
    if len(set(roots)) == 1:
        starts = itertools.accumulate([0, *widths[:2]])
        if not all(_is_heads(view, start, sum(widths)) for view, start in zip(views, starts, strict=True)):
            return None
        is_product = graph.is_layer(roots[0]) and same(shape(roots[0])[-1:], [sum(widths)])
        return roots[:1] if is_rotated and is_product and gains.product_pays(roots[0]) else []
    if len(set(roots)) < 3 or not all(can_stack(graph, min(roots), root) for root in roots):
        return None
    pairs = zip(views, widths, strict=True)
    are_whole = all(_is_heads(view, 0, width) and holds(shape(view.root)[-1] == width) for view, width in pairs)
    return roots if are_whole and gains.product_pays(roots[0]) else None


def _packed(graph: Graph, root: Any, layers: list[Any], tables: Any, sizes: tuple[Any, ...], rotated: int) -> Any:
    """All heads, of which the first `rotated` get RoPE if there are tables."""
    if not layers:
        packed = graph.reshaped(root, sizes)
        return graph.call(rope, packed, *tables, rotated) if tables else packed
    x = graph.reshaped(root.args[0], (*sizes[:2], shape(root.args[0])[-1]))
    epilogue = (*tables[:2], rotated, sizes[3], tables[2]) if tables else ()
    return graph.reshaped(graph.call(stacked, x, [layer.args[1:] for layer in layers], epilogue), sizes)


def rewrite(graph: Graph, node: Any) -> Any:
    q, k, v, settings = node.args
    (batch, length, heads, size), kv_heads = shape(q), shape(k)[2]
    if not same(shape(k), shape(v)) or not same(shape(k), (batch, length, kv_heads, size)):
        return None
    rotations = _rotations(graph, (q, k))
    sources = [*[each.args[0] for each in rotations], v] if rotations else [q, k, v]
    views, counts = [view_of(graph, x, dtype(q)) for x in sources], [heads, kv_heads, kv_heads]
    roots = [view.root for view in views]
    layers = _layers(graph, views, [count * size for count in counts], bool(rotations))
    if layers is None or any(dtype(root) != dtype(q) for root in roots):
        return None
    # The epilogue keeps nothing that is not rotated.
    if layers and rotations and any(consumers(graph, root, dtype(q)) - {*rotations, node} for root in roots[:2]):
        return None

    tables = rotations[0].args[1:4] if rotations else ()
    packed = _packed(graph, roots[0], layers, tables, (batch, length, sum(counts), size), heads + kv_heads)
    replacements = {node: graph.call(packed_attention, packed, kv_heads, settings)}
    # What also goes elsewhere, as keys and values go to a cache, becomes a slice.
    parts = [*rotations, *roots[len(rotations) :]] if len(layers) == 3 else rotations
    for part, start, count in zip(parts, itertools.accumulate([0, *counts]), counts, strict=False):
        if consumers(graph, part, dtype(q)) != {node}:
            key = (slice(None), slice(None), slice(start, start + count), slice(None))
            replacements[part] = graph.reshaped(graph.call("index", packed, key), shape(part))
    return replacements
