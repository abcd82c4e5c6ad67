"""Linear layers that share an input, as one product. Its backward sums their gradients for that input on the way."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.epilogues import as_rows
from fastops.backend.values import holds, shape, value
from fastops.ops.core.layer import Parameters
from fastops.ops.layers import linear_rope, stacked_linear
from fastops.ops.rows.rope import checked_tables

OPS, KERNELS = ("linear",), ("gemm",)

_MOST_LAYERS = 4  # More would keep results alive long before their use.
_WIDEST = 2  # times the input. Joining wider gradients costs more than summing those of the input.


def checked_rope(fields: Any, x: Tensor, dtype: torch.dtype) -> linear_rope.Rope:
    """From the fields of a `Rope`, or none of them."""
    rope = linear_rope.Rope(*fields)
    if not fields:
        return rope
    cos, sin = checked_tables(fields[0], fields[1], (*x.shape[:2], rope.heads, rope.head_size), dtype)
    return rope._replace(cos=cos, sin=sin)


def stacked(x: Tensor, layers: list[Any], rope: Any) -> Tensor:
    weights, options = tuple([Parameters(*layer) for layer in layers]), checked_rope(rope, x, x.dtype)
    if len(weights) == 1:
        return linear_rope.linear_rope(as_rows(x), None, weights[0], options)
    return stacked_linear.stacked_linear(as_rows(x), None, weights, options)


def _kind(layer: Node) -> list[Any]:
    return [x and (value(x).dtype, value(x).requires_grad) for x in layer.args[1:]]


def can_stack(graph: Graph, first: Any, other: Any) -> bool:
    """The other's parameters must also be there by the time of the first."""
    if not (graph.is_layer(first) and graph.is_layer(other)) or other.args[0] is not first.args[0]:
        return False
    return _kind(other) == _kind(first) and all(x < first for x in other.args[1:] if x)


def rewrite(graph: Graph, node: Any) -> Any:
    x = node.args[0]
    layers = [user for user in sorted(x.users) if user >= node and can_stack(graph, node, user)]
    layers = [
        each for each in layers if holds(shape(each)[-1] <= _WIDEST * shape(x)[-1]) and gains.has_whole_vectors(each)
    ]
    layers = layers[:_MOST_LAYERS]
    if len(layers) < 2 or node not in layers or not gains.product_pays(node):
        return None
    y = graph.call(stacked, x, [layer.args[1:] for layer in layers], ())
    parts = graph.call("split", y, "split", [shape(layer)[-1] for layer in layers], -1)
    return dict(zip(layers, graph.items(parts), strict=True))
