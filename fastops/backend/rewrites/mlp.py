"""`down(activation(up(x)))` and `down(activation(gate(x)) * up(x))`, where gate and up may be halves of one layer."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.epilogues import as_rows, residual_after
from fastops.backend.matching.views import View, consumers, past_reshapes, view_of
from fastops.backend.values import dtype, holds, is_float, same, shape
from fastops.ops.core.layer import Parameters
from fastops.ops.layers.mlp import Weights
from fastops.ops.matrix.mlp import gated_mlp_with_biases

OPS, KERNELS = ("activation",), ("gemm",)


def mlp(x: Tensor, layers: list[Any], activation: str, residual: Tensor | None) -> Tensor:
    if len(layers) == 2:
        return F.mlp(as_rows(x), *layers[0], *layers[1], activation=activation, residual=residual)
    return gated_mlp_with_biases(as_rows(x), Weights(*[Parameters(*layer) for layer in layers]), activation, residual)


def _first_layers(graph: Graph, views: list[View], readers: set[Node]) -> list[Any] | None:
    """Their weights and biases, if these views are all of their results and nothing else reads those."""
    roots: list[Any] = list(dict.fromkeys(view.root for view in views))
    if not all(graph.is_layer(root) and consumers(graph, root) <= readers for root in roots):
        return None
    if any(root.args[0] is not roots[0].args[0] for root in roots):
        return None
    starts, width = [view.first_column() for view in views], views[0].part.shape[-1]
    if len(roots) == len(views):
        is_whole = starts == [0] * len(views) and all(holds(shape(root)[-1] == width) for root in roots)
        return [root.args[1:] for root in roots] if is_whole else None
    if None in starts or not same(sorted(starts), (0, width)) or not holds(shape(roots[0])[-1] == 2 * width):  # type: ignore[type-var]
        return None
    halves = [graph.items(graph.call("split", x, "chunk", 2, 0)) if x else [None] * 2 for x in roots[0].args[1:]]
    return [[half[bool(start)] for half in halves] for start in starts]


def rewrite(graph: Graph, node: Any) -> Any:
    before, name = node.args
    hidden, inputs = node, [before]
    if gated := graph.user(node, "mul"):
        up = gated.args[gated.args[0] is node]
        if up is node or not is_float(up) or not same(shape(up), shape(node)) or dtype(up) != dtype(node):
            return None
        hidden, inputs = gated, [before, up]
    rows = past_reshapes(graph, hidden)
    down = graph.user(rows, "linear")
    if not graph.is_layer(down) or down.args[0] is not rows or rows in down.args[1:]:
        return None
    if not (shape(node) and gains.has_whole_vectors(node) and gains.product_pays(down)):
        return None
    views = [view_of(graph, each) for each in inputs]
    if (layers := _first_layers(graph, views, {node, hidden})) is None:
        return None
    x, (last, residual) = views[0].root.args[0], residual_after(graph, down)
    residual = residual and graph.reshaped(residual, (*shape(x)[:-1], shape(down)[-1]))
    return {last: graph.reshaped(graph.call(mlp, x, [*layers, down.args[1:]], name, residual), shape(last))}
