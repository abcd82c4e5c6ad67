"""Reads a graph: decides which of its calls rewrites may look into, and respells those."""

import contextlib
from collections import defaultdict

import torch
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.reading import spellings
from fastops.backend.reading.modes import follow_modes
from fastops.backend.reading.writes import find_writes, is_ordinary, tensors_of
from fastops.backend.values import Leave, is_tensor, name_of, value
from fastops.backend.vocabulary import TARGETS

_SIZE_READERS = ("size", "shape", "numel", "stride", "sym_size", "sym_numel", "sym_stride")
# They see past the elements of their argument, into the rest of its storage.
_STORAGE_READERS = ("as_strided", "as_strided_copy", "as_strided_scatter", "storage_offset", "untyped_storage")


def read(graph: Graph) -> None:
    follow_modes(graph)
    _detach_sizes(graph)
    find_writes(graph)
    shared = _visibly_shared(graph)
    for node in list(graph.fx.nodes):
        if node.op.startswith("call") and tensors_of(node) and node not in graph.why_left:
            try:
                _check(graph, node, shared)
                _respell(graph, node)
            except Leave as reason:
                graph.why_left[node] = reason
    for node in list(graph.fx.nodes):
        # An unused dropout still moves the generator on.
        if not node.users and graph.is_pure(node) and graph.ops[node] not in ("dropout", "other"):
            graph.erase(node)


def _detach_sizes(graph: Graph) -> None:
    """A tensor that is also asked for its size would not count as having one user."""
    for node in list(graph.fx.nodes):
        if name_of(node)[1] in _SIZE_READERS and is_tensor(node.args[0]) and value(node) is not None:
            with contextlib.suppress(Leave):
                is_several = isinstance(value(node), tuple)
                sizes = graph.sizes.as_nodes(tuple(value(node)) if is_several else value(node))
                if is_several:
                    with graph.fx.inserting_before(node):
                        sizes = graph.fx.call_function(torch.Size, (list(sizes),))
                    sizes.meta["example_value"], graph.states[sizes] = value(node), graph.states[node]
                if isinstance(sizes, Node):
                    node.replace_all_uses_with(sizes)
                if not node.users:
                    graph.erase(node)


def _visibly_shared(graph: Graph) -> set[object]:
    """The storages whose views must stay views of each other."""
    returned = defaultdict(set)
    for node in graph.fx.output_node().all_input_nodes:
        for key in graph.storages[node]:
            returned[key].add(id(value(node)))
    readers = [node for node in graph.fx.nodes if name_of(node)[1] in _STORAGE_READERS]
    read_whole = {key for node in readers for arg in node.all_input_nodes for key in graph.storages[arg]}
    return read_whole | {key for key, views in returned.items() if len(views) > 1}


def _check(graph: Graph, node: Node, shared: set[object]) -> None:
    involved = [node, *node.all_input_nodes]
    for x in [x for each in involved for x in tensors_of(each)]:
        if not is_ordinary(x) or x.device.type not in ("cpu", "cuda"):
            raise Leave("it has a tensor subclass, a sparse tensor, or one on another kind of device")
        graph.sizes.check((*x.shape, *x.stride()))
    writers = [graph.last_writer.get(key) for each in involved for key in graph.storages.get(each, ())]
    is_own_write_understood = name_of(node) == ("F", "batch_norm")
    if any(writer > node or (writer is node and not is_own_write_understood) for writer in writers if writer):
        raise Leave("its result or one of its inputs is changed in place")
    if graph.storages[node] & shared:
        raise Leave("the model relies on its result sharing memory with another tensor")


def _respell(graph: Graph, node: Node) -> None:
    spelled = spellings.read(node)
    if spelled is None:
        op = spellings.category(node)
        if op is None or any(graph.storages[node] & graph.storages.get(arg, set()) for arg in node.all_input_nodes):
            raise Leave("it is not known with these arguments")
    else:
        op, sources = spelled[0], node.all_input_nodes
        if op == "item" and sources[0] not in graph.ops:
            raise Leave("it is a result of a call that is not understood")
        # Without autograd, a copy cuts the gradient and a view does not, and the strides decide which it is.
        if op in ("reshape", "contiguous") and not graph.states[node].grad and _has_history(sources[0]):
            raise Leave("it may be a view, without autograd, of a result that has a gradient")
        node.args, node.kwargs, node.target = graph.sizes.as_nodes(spelled[1:]), {}, TARGETS[op]
        node.op = "call_method" if isinstance(node.target, str) else "call_function"
    graph.ops[node] = op


def _has_history(node: Node) -> bool:
    return value(node).grad_fn is not None
