"""`activation(batch_norm(conv(x)) + residual)`, or any part of that with the norm; and runs of these as one chain."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.epilogues import activation_after, addend, any_layout, channels_last
from fastops.backend.values import Leave, NoGain, dtype, fixed, name_of, shape
from fastops.ops.blocks.conv_chain import Link, Options, conv_chain
from fastops.ops.core.layer import Parameters
from fastops.ops.image.batch_norm import batch_norm_with_moments
from fastops.ops.layers.pooled_batch_norm import Pool

OPS, KERNELS = ("batch_norm",), ("batch_norm", "conv")


def chain(x: Tensor, residual: Tensor | None, layers: list[Any], links: list[Any], *settings: Any) -> Any:
    weights, (is_forked, shortcut, pool) = tuple([Parameters(*layer) for layer in layers]), settings
    options = Options([Link(*link) for link in links], is_forked, shortcut and Link(*shortcut), pool and Pool(*pool))
    return conv_chain(channels_last(x), None if residual is None else channels_last(residual), weights, options)


def batch_norm(x: Tensor, residual: Tensor | None, affine: Any, *settings: Any) -> Tensor:
    (mean, variance, batches), is_training, momentum, eps, activation = settings
    x, residual, (weight, bias) = channels_last(x), None if residual is None else channels_last(residual), affine
    options = (is_training, momentum, eps, residual, activation)
    return batch_norm_with_moments(x, mean, variance, weight, bias, *options, batches=batches)


class _Unit(NamedTuple):
    norm: Any
    conv: Any
    residual: Any
    last: Node
    counting: Node | None  # `num_batches_tracked.add_(1)`, which our kernel does too
    settings: tuple[Any, ...]  # those of a Link, but the geometry


def _counting(graph: Graph, norm: Any) -> Node | None:
    node = norm.prev
    while node.op.startswith("call") and name_of(node)[1] in ("item", "add_"):
        if name_of(node)[1] == "add_" and node.args[1:] == (1,) and not (node.kwargs or node.users):
            counter = node.args[0]
            is_counter = counter.op == "placeholder" and dtype(counter) == torch.int64 and shape(counter) == ()
            is_here = gains.is_cuda(counter) == gains.is_cuda(norm)
            return node if is_counter and is_here and graph.is_private(counter) else None
        node = node.prev
    return None


def _unit(graph: Graph, norm: Any) -> _Unit:
    x, mean, variance, _, _, is_training, momentum, eps = norm.args
    if is_training and not all(graph.is_private(each) for each in (mean, variance) if each):
        raise Leave("its running statistics are read elsewhere in the graph")
    if is_training and mean and graph.outer and graph.inductor:
        raise Leave("it updates its running statistics in a checkpointed region")
    total, residual = addend(graph, norm)
    if total and dtype(residual) != dtype(norm):
        total = residual = None
    last, activation = activation_after(graph, total or norm)
    conv = x if graph.op(x) == "conv" and len(x.users) == 1 and len(shape(x)) == len(shape(x.args[1])) == 4 else None
    conv = conv if gains.product_pays(x, is_convolution=True) else None
    gains.check_dtype(norm)
    if gains.would_never_store(graph, last):
        raise NoGain("Inductor fuses it with what follows")
    counting = _counting(graph, norm) if is_training else None
    running = (mean, variance, counting and counting.args[0])
    return _Unit(norm, conv, residual, last, counting, (running, is_training, fixed(momentum), fixed(eps), activation))


def _next(graph: Graph, unit: _Unit) -> _Unit | None:
    conv = graph.user(unit.last, "conv")
    norm = conv and conv.args[0] is unit.last and unit.last not in conv.args[1:] and graph.user(conv, "batch_norm")
    try:
        following = _unit(graph, norm) if norm and unit.residual is None else None
    except Leave:
        return None
    return following if following and following.conv is conv else None


def _shortcut(graph: Graph, end: _Unit) -> _Unit | None:
    """The convolution and the norm that make the residual of a unit with ReLU, and nothing else."""
    norm = end.residual
    if not (end.conv and norm and graph.op(norm) == "batch_norm" and len(norm.users) == 1):
        return None
    try:
        unit = _unit(graph, norm)
    except Leave:
        return None
    is_beside = unit.conv and unit.last is end.last and dtype(unit.conv.args[0]) == dtype(norm)
    return unit._replace(settings=(*unit.settings[:-1], None)) if is_beside and unit.settings[-1] == "relu" else None


def rewrite(graph: Graph, node: Any) -> Any:
    units = [_unit(graph, node)]
    while units[0].conv and (following := _next(graph, units[-1])):
        units.append(following)
    last, residual = units[-1].last, units[-1].residual
    if shortcut := _shortcut(graph, units[-1]):
        units, residual = [*units, shortcut], any_layout(graph, shortcut.conv.args[0])
    absorbed = dict.fromkeys(each for unit in units for each in (unit.norm, unit.counting) if each)
    if not units[0].conv:
        x = any_layout(graph, node.args[0])
        return {**absorbed, last: graph.call(batch_norm, x, residual, node.args[3:5], *units[0].settings)}
    layers = [layer for unit in units for layer in (unit.conv.args[1:3], unit.norm.args[3:5])]
    links = [(unit.conv.args[3:], *unit.settings) for unit in units]
    pool = None
    if (pooled := graph.user(last, "max_pool2d")) and residual is None and units[-1].settings[-1] == "relu":
        last, pool = (pooled, pooled.args[1:]) if Pool(*pooled.args[1:]).can_run_first else (last, None)
    # The norm's backward adds the gradients of two users as it reads them.
    is_forked = graph.state.grad and len(last.users) == 2 and all(map(graph.op, last.users))
    beside = links.pop() if shortcut else None
    y = graph.call(chain, any_layout(graph, units[0].conv.args[0]), residual, layers, links, is_forked, beside, pool)
    return {**absorbed, last: graph.items(y) if is_forked else y}
