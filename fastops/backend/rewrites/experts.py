"""A mixture's experts, as transformers' experts interface runs them. This rewrite comes before the graph is read.

A known gate goes into the products' epilogues. Any other stays where it is, between the two halves of the layer.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.sorted_experts import SortedExperts
from fastops.backend.reading.writes import is_ordinary
from fastops.backend.values import Leave, NoGain, dtype, fixed, name_of, value
from fastops.nn.gate_form import options_of, read_gate
from fastops.ops.core.copy import contiguous, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.torch_internals import version_of
from fastops.ops.experts.gate import Gate
from fastops.ops.experts.routing import Routing, route
from fastops.ops.layers import experts as layers

OPS, KERNELS, IS_BEFORE_READING = ("sort",), ("moe",), True


def _cast_weights(weights: Tensor, like: Tensor) -> Tensor:
    """Some routers work in float32 whatever the model does."""
    return to_dtype(weights, torch.float64) if like.dtype == torch.float64 else weights


def experts(x: Tensor, ids: Tensor, weights: Tensor, up: Any, down: Any, gate: Any, to: torch.dtype) -> Tensor:
    """`up` and `down` are each a matrix as the grouped product takes it, and a bias."""
    slots, options = (x.shape[0], -1), {"b_gate_up": up[1], "b_down": down[1], **options_of(Gate(*gate))}
    weights = _cast_weights(weights, up[0]).reshape(slots)
    return to_dtype(
        F.moe(to_dtype(x, matmul_dtype(up[0])), up[0].mT, down[0].mT, ids.reshape(slots), weights, **options), to
    )


def expert_up(x: Tensor, ids: Tensor, matrix: Tensor, bias: MaybeTensor) -> tuple[Tensor, ...]:
    """The preactivations, and the routing. The weights may not exist yet, and zeros make every large id remote."""
    ids = ids.reshape(x.shape[0], -1)
    routing = route(ids, x.new_zeros(ids.shape), matrix.shape[0])
    rows = layers.expert_up(to_dtype(x, matmul_dtype(matrix)), None, Parameters(matrix.mT, bias), routing)
    return contiguous(to_dtype(rows, matrix.dtype)), *routing


def expert_down(hidden: Tensor, ids: Tensor, weights: Tensor, down: Any, first: Any, to: torch.dtype) -> Tensor:
    routing = Routing(*first[1:])
    slots, hidden = routing.row_of_slot.shape, to_dtype(hidden, matmul_dtype(down[0]))
    options = layers.Options(ids.reshape(slots), routing, Gate("none"))
    weights = _cast_weights(weights, down[0]).reshape(slots)
    return to_dtype(layers.expert_down(hidden, weights, Parameters(down[0].mT, down[1]), options), to)


def _number(argument: Any) -> Any:
    return fixed(argument) if isinstance(value(argument), torch.SymFloat) else argument


def _fused_gate(layer: SortedExperts) -> Gate | None:
    hidden = layer.hidden
    if name_of(hidden) == ("Tensor", "to") and hidden.args[1:] == (dtype(layer.inputs["down"]),):
        hidden = hidden.all_input_nodes[0]
    # A call whose result is unused may have written to one that is.
    return read_gate(layer.preactivations, hidden, _number) if all(node.users for node in layer.gate) else None


def _insert(graph: Graph, place: Node, made: list[Node], function: Any, *arguments: Any) -> Node:
    try:
        result = graph.evaluate(function, map_arg(arguments, value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise Leave(str(error).splitlines()[0]) from error
    with graph.fx.inserting_before(place):
        made.append(node := graph.fx.call_function(function, arguments))
    node.meta, graph.states[node] = {**place.meta, "example_value": result}, graph.state
    return node


def _replacements(graph: Graph, layer: SortedExperts, made: list[Node]) -> dict[Node, Node]:
    # Backward reads the inputs themselves, where it read sorted copies. So one that is ever written is copied.
    given = {
        name: _insert(graph, layer.readers[name], made, torch.clone, node)
        if not value(node).is_inference() and version_of(value(node))
        else node
        for name, node in layer.inputs.items()
    }
    result, weights = layer.calls["result"], given.get("slot_weights") or given["token_weights"]
    up, down = [(given[name], given.get(f"{name}_bias")) for name in ("up", "down")]
    if gate := _fused_gate(layer):
        arguments = given["x"], given["ids"], weights, up, down, tuple(gate), dtype(result)
        return {result: _insert(graph, result, made, experts, *arguments)}
    first = _insert(graph, layer.gate[0], made, expert_up, given["x"], given["ids"], *up)
    rows = _insert(graph, layer.gate[0], made, operator.getitem, first, 0)
    rows.meta["example_value"] = value(layer.preactivations)  # The gate's views and writes are of that one.
    last = _insert(graph, result, made, expert_down, layer.hidden, given["ids"], weights, down, first, dtype(result))
    return {layer.preactivations: rows, result: last}


def rewrite(graph: Graph, node: Node) -> bool:
    layer = SortedExperts(node)
    if not layer.is_whole:
        return False
    graph.state, old = graph.states[node], [*layer.calls.values(), *layer.gate]
    if any(graph.states[each] != graph.state or each in graph.why_left for each in old):
        raise Leave("autocast or autograd is switched inside it")
    if not all(is_ordinary(value(each)) for each in layer.inputs.values()):
        raise Leave("it has a tensor subclass")
    if not (graph.state.autocasts(value(node.args[0]).device) or gains.product_pays(layer.calls["up"])):
        raise NoGain("PyTorch is faster in float64, and in float32 without TF32")
    made: list[Node] = []
    try:
        replacements = _replacements(graph, layer, made)
    except Leave:
        for each in reversed(made):
            graph.fx.erase_node(each)
        raise
    for before, after in replacements.items():
        before.replace_all_uses_with(after, lambda user: user not in layer.calls.values())
    for each in sorted(layer.calls.values() if len(replacements) > 1 else old, reverse=True):
        graph.fx.erase_node(each)
    return True
