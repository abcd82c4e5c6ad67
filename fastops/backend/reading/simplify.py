"""Removes what does nothing, and puts what is left into one form, so that a rewrite has few cases to know."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_aggregate

from fastops.backend.graph import Graph
from fastops.backend.replacing import Rule, attempt
from fastops.backend.values import can_hold, dtype, holds, is_number, same, shape, value
from fastops.backend.vocabulary import POINTWISE, PRODUCTS, VIEWS

_RULES: dict[str, list[Rule]] = defaultdict(list)
_MERGEABLE = {*POINTWISE, *VIEWS, "mean", "any", "full", "arange", "cat", "repeat_interleave", "pointwise"} - {
    "split",
    "item",
}


def simplifies(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES[op].append(rule)
        return rule

    return register


def simplify(graph: Graph, nodes: Iterable[Node]) -> None:
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        op = graph.ops.get(node)
        for rule in (*_RULES.get(op, ()), _merge_with_twin) if isinstance(op, str) else ():
            if (changed := attempt(graph, rule, node, is_reported=op in PRODUCTS)) is not None:
                pending += changed[::-1]
                break


def _key(node: Node) -> Any:
    """Unlike its arguments, it tells 1 from 1.0 and True."""
    return node.target, map_aggregate((node.args, node.kwargs), lambda arg: arg if isinstance(arg, Node) else repr(arg))


def _merge_with_twin(graph: Graph, node: Node) -> Any:
    op, sources = graph.op(node), node.all_input_nodes
    if op not in _MERGEABLE:
        return None
    others = sources[0].users if sources else graph.fx.find_nodes(op="call_function", target=node.target)
    twin = next(
        (each for each in others if each is not node and graph.op(each) == op and _key(each) == _key(node)), None
    )
    return twin and {max(node, twin): min(node, twin)}


def _instead_of_copy(graph: Graph, x: Any) -> Any:
    """A copy of an input stays, since the caller may overwrite the original before backward."""
    return None if graph.is_input(x) else x


@simplifies("alias", "clone")
def _alias(graph: Graph, node: Any) -> Any:
    return node.args[0] if graph.op(node) == "alias" else _instead_of_copy(graph, node.args[0])


@simplifies("cast")
def _cast(graph: Graph, node: Any) -> Any:
    x, to = node.args
    if dtype(x) == to:
        return x
    if (inner := graph.match(x, "cast")) and can_hold(dtype(x), dtype(inner[0])):
        return graph.cast(inner[0], to)
    # A narrowing cast moves toward its producer, which may then give that dtype itself.
    if graph.match(x, "reshape", "permute", "contiguous") and len(x.users) == 1 and can_hold(dtype(x), to):
        return graph.call(graph.ops[x], graph.cast(x.args[0], to), *x.args[1:])
    return None


@simplifies("reshape", "expand")
def _reshape(graph: Graph, node: Any) -> Any:
    x = node.args[0]
    if same(shape(x), shape(node)):
        return x
    is_second = graph.op(node) == "reshape" and graph.match(x, "reshape", "contiguous") and len(x.users) == 1
    return graph.reshaped(x.args[0], shape(node)) if is_second else None


@simplifies("permute")
def _permute(graph: Graph, node: Any) -> Any:
    x, dims = node.args
    if list(dims) == sorted(dims):
        return x
    inner = graph.match(x, "permute")
    return inner and graph.call("permute", inner[0], tuple([inner[1][dim] for dim in dims]))


@simplifies("index")
def _whole_slice(graph: Graph, node: Any) -> Any:
    return node.args[0] if same(shape(node), shape(node.args[0])) else None


@simplifies("index_and_unsqueeze")
def _new_dimensions(graph: Graph, node: Any) -> Any:
    x, keys = node.args
    return graph.reshaped(graph.call("index", x, tuple([key for key in keys if key is not None])), shape(node))


@simplifies("add", "sub", "mul", "div")
def _neutral_operand(graph: Graph, node: Any) -> Any:
    op, (first, second) = graph.op(node), node.args
    neutral = 0 if op in ("add", "sub") else 1
    if is_number(second) and second == neutral:
        return _instead_of_copy(graph, first)
    return _instead_of_copy(graph, second) if op in ("add", "mul") and is_number(first) and first == neutral else None


@simplifies("cat")
def _cat_of_one(graph: Graph, node: Any) -> Any:
    """As when an empty cache is extended."""
    parts = [part for part in node.args[0] if not (graph.match(part, "full") and holds(value(part).numel() == 0))]
    return _instead_of_copy(graph, parts[0]) if len(parts) == 1 else None


@simplifies("nll_loss")
def _cross_entropy(graph: Graph, node: Any) -> Any:
    x, target, *settings = node.args
    rows = x.args[0] if graph.match(x, "reshape") and len(x.users) == 1 and len(shape(x)) == 2 else x
    inner = graph.match(rows, "log_softmax")
    if not inner or len(rows.users) > 1:
        return None
    is_over_classes = (
        inner[1] == 1 if rows is x else inner[1] == len(shape(rows)) - 1 and same(shape(rows)[-1:], shape(x)[1:])
    )
    if not is_over_classes or len(shape(x)) < 2:
        return None
    return graph.call(
        "cross_entropy", graph.reshaped(graph.cast(inner[0], dtype(rows)), shape(x)), target, *settings, 0.0
    )
