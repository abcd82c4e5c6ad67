"""Runs the end of a graph eagerly, after the code that Inductor made of the rest.

A compiled backward takes a gradient for every output, and is given zeros for those that the loss did not use. For
returned logits these are gigabytes, which are then added to the real gradient. Autograd has no such need.
"""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx import Node

from fastops.backend.boundary import restride
from fastops.backend.graph import Graph
from fastops.backend.values import is_tensor, shape
from fastops.backend.vocabulary import POINTWISE


def _descendants(nodes: list[Node]) -> list[Node]:
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and node.op != "output":
            found.add(node)
            pending += node.users
    return sorted(found)


def _is_light(graph: Graph, node: Node) -> bool:
    if node.target is restride:
        return all(user.op == "output" for user in node.users)
    is_scalar = graph.ops.get(node) in POINTWISE and is_tensor(node) and shape(node) == ()
    return is_scalar or graph.is_view(node) or graph.ops.get(node) == "cast"


def may_start_at(graph: Graph, layer: Node, loss: Node) -> bool:
    """Whether only the loss, views, casts and arithmetic on scalars follow the layer, in the caller's mode."""
    nodes, entry = _descendants([layer]), graph.entry
    modes = {graph.states[node]._replace(autocast=entry.autocast) for node in (*nodes, graph.fx.output_node())}
    return (
        not graph.outer and modes == {entry} and all(node in (layer, loss) or _is_light(graph, node) for node in nodes)
    )


def cut(module: fx.GraphModule, start: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Takes the calls of `start`, and all that follows them, out of the module.

    Gives a function that puts them back behind the compiled module.
    """
    graph = module.graph
    nodes, output = _descendants(list(graph.find_nodes(op="call_function", target=start))), graph.output_node()
    if not nodes:
        return lambda compiled: compiled
    inputs = list(graph.find_nodes(op="placeholder"))
    sources = dict.fromkeys(source for node in (*nodes, output) for source in node.all_input_nodes)
    handed_on = [source for source in sources if source not in nodes and source not in inputs]

    tail = fx.Graph()
    copies = {node: tail.placeholder(node.name) for node in (*inputs, *handed_on)}
    for node in (*nodes, output):
        copies[node] = tail.node_copy(node, copies.__getitem__)
    output.args = (tuple(handed_on),)
    for node in reversed(nodes):
        graph.erase_node(node)
    module.recompile()
    finish = fx.GraphModule({}, tail).forward
    return lambda compiled: lambda *args: finish(*args, *compiled(*args))
