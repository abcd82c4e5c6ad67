"""Rewrites may change a tensor's strides, and make it a view. This undoes that for whatever could tell the difference:
the graph's caller, and every call that is not understood.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.values import holds, is_tensor, value


def restride(x: Tensor, strides: Sequence[Any], must_copy: bool) -> Tensor:
    sizes = x.shape
    if not must_copy and all(size == 1 or ours == theirs for size, ours, theirs in zip(sizes, x.stride(), strides)):  # noqa: B905
        return x
    distinct = x[tuple([slice(1 if stride == 0 else None) for stride in strides])] if 0 in strides else x
    copy = distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)
    return copy if distinct is x else copy.expand(sizes)


def mark(graph: Graph) -> dict[Node, frozenset[object]]:
    """Before any rewrite. Gives the new nodes, each with the storage that its tensor had."""
    marks: dict[Node, frozenset[object]] = {}
    # Aliases that are one tensor in eager mode stay one.
    known: dict[tuple[int, frozenset[object]], Node] = {}
    for node in list(graph.fx.nodes):
        for source in node.all_input_nodes if node not in graph.ops else ():
            if source in graph.ops and is_tensor(source):
                key = id(value(source)), graph.storages[source]
                if key not in known:
                    strides = graph.sizes.as_nodes(value(source).stride())
                    with graph.fx.inserting_before(node):
                        known[key] = graph.fx.call_function(restride, (source, strides, False))
                    known[key].meta["example_value"], graph.states[known[key]] = value(source), graph.states[node]
                    marks[known[key]] = graph.storages[source]
                node.replace_input_with(source, known[key])
    return marks


def settle(graph: Graph, marks: dict[Node, frozenset[object]]) -> None:
    """After all rewrites. A tensor gets memory of its own again if it now lies in another's."""
    for node, storages in marks.items():
        source = node.all_input_nodes[0]
        root = graph.root(source)
        if not storages <= graph.storages.get(root, frozenset()):
            node.update_arg(2, True)
        elif root not in graph.ops or holds(value(source).numel() <= 1):
            node.replace_all_uses_with(source)
            graph.erase(node)


def unmarked(node: Any) -> Any:
    return node.args[0] if isinstance(node, Node) and node.target is restride else node
