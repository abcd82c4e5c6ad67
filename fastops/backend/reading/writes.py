"""Finds a graph's writes. Those that nothing could observe, such as `relu_` on a fresh result, become pure calls."""

import inspect
import operator
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from fastops.backend.graph import Graph
from fastops.backend.reading import spellings
from fastops.backend.regions import bodies_of
from fastops.backend.values import dtype, holds, is_tensor, name_of, value
from fastops.ops.core.torch_internals import FakeTensor, is_higher_order, pytree, schemas_of, version_of

_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
)
_PURE_OPERATORS = {f"i{name.rstrip('_')}": getattr(operator, name) for name in _OPERATORS}


def tensors_of(arg: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value(arg)) if isinstance(leaf, Tensor)]


def is_ordinary(x: Tensor) -> bool:
    """Not a subclass such as DTensor, nor sparse, nor a wrapper of torch.func."""
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested


def storages_of(node: Node) -> frozenset[object]:
    return frozenset(StorageWeakRef(x.untyped_storage()) if is_ordinary(x) else id(x) for x in tensors_of(node))


def _nodes_in(arg: Any) -> list[Node]:
    nodes: list[Node] = []
    fx.map_arg(arg, nodes.append)
    return nodes


def _with_inplace_flag(node: Node) -> inspect.BoundArguments | None:
    if name_of(node)[0] != "F":
        return None
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    return bound if bound.arguments.get("inplace") else None


def _declared(module: fx.GraphModule, node: Node) -> list[Node]:
    """The arguments that a call writes, by its name, its schema or its body."""
    home, name = name_of(node)
    if "out" in node.kwargs:
        return _nodes_in(node.kwargs["out"])
    if home == "operator":
        return _nodes_in(node.args[0]) if name in _PURE_OPERATORS or name == "setitem" else []
    if (name.endswith("_") and not name.endswith("__")) or name == "register_hook" or _with_inplace_flag(node):
        return node.all_input_nodes[: None if name.startswith("_") else 1]
    if "batch_norm" in name or "instance_norm" in name:
        spelled = spellings.read(node)
        if spelled:
            return _nodes_in(spelled[2:4]) if spelled[6] else []
        return node.all_input_nodes[1:]
    if is_higher_order(node.target):
        if node.target.name() == "register_hook":  # type: ignore[union-attr]
            return node.all_input_nodes[:1]  # The hook is also for the gradients of earlier uses.
        bodies = bodies_of(module, node)
        return node.all_input_nodes if not bodies or any(map(written_inputs, bodies)) else []
    if not home and any(schema.is_mutable for schema in schemas_of(node.target)):
        return node.all_input_nodes
    # What wraps a tensor may share its memory unseen.
    return [] if node.op == "output" or all(map(is_ordinary, tensors_of(node))) else node.all_input_nodes


def written_inputs(body: fx.GraphModule) -> set[int]:
    """Their positions."""
    unexplained = _unexplained(body)
    keys = {key for node in body.graph.nodes for arg in _written(body, node, unexplained) for key in storages_of(arg)}
    return {place for place, node in enumerate(body.graph.find_nodes(op="placeholder")) if keys & storages_of(node)}


def _unexplained(module: fx.GraphModule) -> set[object]:
    """The storages whose version counters show more writes than the calls declare."""
    nodes = list(module.graph.nodes)
    declared = Counter(key for node in nodes for arg in _declared(module, node) for key in storages_of(arg))
    fakes = [x for node in nodes for x in tensors_of(node) if is_ordinary(x) and not x.is_inference()]
    keys = [StorageWeakRef(x.untyped_storage()) for x in fakes]
    return {key for key, x in zip(keys, fakes, strict=True) if version_of(x) > declared[key]}


def _written(module: fx.GraphModule, node: Node, unexplained: set[object]) -> list[Node]:
    written = _declared(module, node)
    if unexplained and node.op.startswith("call") and not is_higher_order(node.target) and not spellings.is_known(node):
        return [arg for arg in node.all_input_nodes if arg in written or storages_of(arg) & unexplained]
    return written


def _pure_form(node: Node) -> tuple[Any, Any, Any] | None:
    """The target, arguments and keywords of the call that gives as a new tensor what this one writes."""
    home, name = name_of(node)
    if home == "operator":
        return (_PURE_OPERATORS[name], node.args, {}) if name in _PURE_OPERATORS else None
    if bound := _with_inplace_flag(node):
        bound.arguments["inplace"] = False
        return node.target, bound.args, bound.kwargs
    pure = name.removesuffix("_")
    if pure == name or not (spellings.is_pointwise(pure) or pure in ("masked_fill", "tril", "triu")):
        return None
    return (pure, node.args, node.kwargs) if hasattr(Tensor, pure) else None


def _is_differentiated(graph: Graph, node: Node) -> bool:
    return graph.states[node].grad and any(x.requires_grad for arg in node.all_input_nodes for x in tensors_of(arg))


def _is_unobserved(graph: Graph, node: Node, aliases: list[Node]) -> bool:
    """Whether it overwrites all of a result of the graph, which from then on is used only under the same name."""
    x = value(node)
    if not (is_tensor(x) and is_ordinary(x) and node.args and value(node.args[0]) is x) or node in graph.why_left:
        return False
    if not holds(x.numel() * x.itemsize == x.untyped_storage().nbytes()):
        return False
    earlier = [alias for alias in aliases if alias < node]
    # A write without autograd keeps the old gradient, and a write with it may be the first to need one.
    if x.requires_grad and not all(_is_differentiated(graph, each) for each in (*earlier, node)):
        return False
    is_ours = all(alias.op.startswith("call") and name_of(alias)[0] for alias in earlier)
    return is_ours and all(value(alias) is x or max(alias.users, default=node) <= node for alias in earlier)


def _make_pure(graph: Graph, node: Node, form: tuple[Any, Any, Any], aliases: list[Node]) -> list[Node]:
    """Gives the aliases of the new tensor."""
    (target, args, kwargs), graph.state = form, graph.states[node]
    function = getattr(Tensor, target) if isinstance(target, str) else target
    result = graph.evaluate(lambda: function(*fx.map_arg(args, value), **fx.map_arg(kwargs, value)), ())
    with graph.fx.inserting_before(node):
        pure = graph.fx.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
    pure.meta, graph.states[pure] = {**node.meta, "example_value": result}, graph.state
    # The write's own node becomes the cast that it implied, and keeps the strides that later calls may rely on.
    node.op, node.target, node.args, node.kwargs = "call_method", "to", (pure, dtype(node)), {}
    for alias in aliases:
        if alias < node:
            alias.replace_all_uses_with(node, lambda user: user > node)
    later = [pure, *[alias for alias in aliases if alias >= node]]
    key = object()
    graph.storages.update(dict.fromkeys(later, frozenset([key])))
    return later


def find_writes(graph: Graph) -> None:
    """Fills in the graph's storages and their last writers."""
    unexplained = _unexplained(graph.module)
    aliases: dict[object, list[Node]] = defaultdict(list)
    for node in graph.fx.nodes:
        graph.storages[node] = storages_of(node)
        for key in graph.storages[node]:
            aliases[key].append(node)
    for node in list(graph.fx.nodes):
        keys, form = list(graph.storages[node]), _pure_form(node)
        if form and len(keys) == 1 and _is_unobserved(graph, node, aliases[keys[0]]):
            later = _make_pure(graph, node, form, aliases[keys[0]])
            aliases[next(iter(graph.storages[node]))] = later
    for node in graph.fx.nodes:
        for arg in _written(graph.module, node, unexplained):
            graph.last_writer.update(dict.fromkeys(graph.storages[arg], node))
            graph.writers.add(node)
