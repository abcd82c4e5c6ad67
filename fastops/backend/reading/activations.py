"""Recognises activations that are written out, such as `x * sigmoid(x)`, whatever the order of their factors."""

import math
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching.algebra import ARITHMETIC, agree, enclosing, expand, monomial
from fastops.backend.values import dtype, is_float

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
# Each is x * (a + b * f(c * x + d * x^3)).
_CURVES: dict[str, dict[str, tuple[float, ...]]] = {
    "sigmoid": {"silu": (0, 1, 1, 0), "gelu_tanh": (0, 1, 2 * _SLOPE, 2 * _SLOPE * _CUBIC)},
    "tanh": {"gelu_tanh": (0.5, 0.5, _SLOPE, _SLOPE * _CUBIC)},
    "erf": {"gelu": (0.5, 0.5, math.sqrt(0.5), 0)},
}
ANCHORS = (*_CURVES, "activation")


def _candidates(graph: Graph, node: Any, depth: int = 6) -> Iterator[Node]:
    """The tensors that it is computed from."""
    if is_float(node):
        yield node
        if depth and graph.op(node) in ARITHMETIC:
            for arg in node.args:
                yield from _candidates(graph, arg, depth - 1)


def _forms(graph: Graph, node: Any) -> Iterator[tuple[str, Node, Any]]:
    """The activations that this call may be the heart of: each name, its input, and the polynomial around the call."""
    if graph.op(node) == "activation":
        if node.args[1] == "relu":
            yield "relu2", node.args[0], {monomial((node, 2)): 1}
        return
    for x in dict.fromkeys(graph.unwidened(each) for each in _candidates(graph, node.args[0])):
        inner = expand(graph, node.args[0], dtype(x), {x}.__contains__)
        for name, (a, b, c, d) in _CURVES[str(graph.op(node))].items():
            if agree(inner, _without_zeros({monomial(x): c, monomial((x, 3)): d}), dtype(node)):
                yield name, x, _without_zeros({monomial(x): a, monomial(x, node): b})


def _without_zeros(terms: dict[Any, Any]) -> dict[Any, Any]:
    return {term: coefficient for term, coefficient in terms.items() if coefficient}


def recognise(graph: Graph, node: Node) -> Any:
    for name, x, expected in _forms(graph, node):
        for outer in enclosing(graph, node):
            if agree(expand(graph, outer, dtype(x), {x, node}.__contains__), expected, dtype(outer)):
                # Under autocast a power is float32. A product that follows rounds it again.
                last = graph.user(outer, "cast") or outer
                last = last if dtype(last) == dtype(x) else outer
                return {last: graph.call("activation", graph.cast(x, dtype(last)), name)}
    return None
