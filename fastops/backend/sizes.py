"""Symbolic sizes as nodes. They are computed from the graph's inputs, so that they keep no other tensor alive."""

import functools
from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_aggregate

from fastops.backend.values import Leave, is_tensor, shape, value
from fastops.ops.core.torch_internals import interpret_size


@functools.lru_cache(1024)
def _is_computable(expression: Any) -> bool:
    scratch = fx.proxy.GraphAppendingTracer(fx.Graph())
    inputs = {symbol: scratch.create_proxy("placeholder", symbol.name, (), {}) for symbol in expression.free_symbols}
    try:
        interpret_size(expression, inputs)
    except Exception:  # torch's interpreter fails in many ways on a function that it lacks.
        return False
    return True


class Sizes:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._tracer = graph, fx.proxy.GraphAppendingTracer(graph)
        self._inputs = list(graph.find_nodes(op="placeholder"))
        self._nodes: dict[Any, Node] = {}
        # Where to read each size: from an input that is one, or else from an input's shape.
        places = [(size, (x, dim)) for x in self._inputs if is_tensor(x) for dim, size in enumerate(shape(x))]
        places += [(value(x), (x, None)) for x in self._inputs]  # type: ignore[misc]
        self._places = {size.node.expr: place for size, place in places if isinstance(size, torch.SymInt)}

    def check(self, sizes: Any) -> None:
        expressions = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
        if not all(each.free_symbols <= self._places.keys() and _is_computable(each) for each in expressions):
            raise Leave("one of its sizes depends on data, or on more than the shapes of the graph's inputs")

    def as_nodes(self, args: Any) -> Any:
        return map_aggregate(args, lambda arg: self._node(arg) if isinstance(arg, torch.SymInt) else arg)

    def _node(self, size: torch.SymInt) -> Node | int:
        expression = size.node.expr
        if expression.is_Integer:
            return int(expression)
        if expression not in self._nodes:
            self.check([size])
            with self._graph.inserting_before(max(self._inputs).next):
                symbols = {symbol: self._read(*self._places[symbol]) for symbol in expression.free_symbols}
                self._nodes[expression] = interpret_size(expression, symbols).node
            self._nodes[expression].meta["example_value"] = size
        return self._nodes[expression]

    def _read(self, x: Node, dim: int | None) -> Any:
        proxy = fx.Proxy(x, self._tracer)
        return proxy if dim is None else proxy.size(dim)
