"""The output layer with its cross-entropy, through casts, reshapes, shifts, a scale and a cap."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fastops import functional as F
from fastops.backend import tail
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.epilogues import as_rows
from fastops.backend.values import Leave, NoGain, dtype, fixed, holds, is_float, is_number, same, shape
from fastops.ops.core.dtypes import HALF_DTYPES, accumulator
from fastops.ops.core.layer import Parameters
from fastops.ops.layers import linear
from fastops.ops.loss.cross_entropy import cross_entropy_op

OPS, KERNELS = ("cross_entropy",), ("linear_loss", "loss", "gemm")

_VIEWS = ("reshape", "permute", "index", "contiguous")


def linear_loss(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, settings: Any, cap: Any, to: torch.dtype
) -> Tensor:
    keywords = dict(zip(("weight", "ignore_index", "reduction", "label_smoothing"), settings, strict=True))
    return F.linear_cross_entropy(as_rows(x), weight, target, linear_bias=bias, softcap=cap, out_dtype=to, **keywords)


def loss(logits: Tensor, target: Tensor, settings: Any, to: torch.dtype) -> Tensor:
    weight, ignored, reduction, smoothing = settings
    return cross_entropy_op(logits, target, weight, reduction, to, ignored, smoothing, 0.0, 0.0)[0]


def logits_and_loss(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    """It heeds no autocast, so it may run after the graph."""
    logits = linear.linear(as_rows(x), None, Parameters(weight, bias), linear.Options(x.dtype))
    return logits, loss(logits.view(-1, logits.shape[-1]), *rest)


def _steps(graph: Graph, logits: Any) -> tuple[Any, list[Node]]:
    """The linear layer, and what leads from it to the logits."""
    steps = []
    while graph.match(logits, *_VIEWS, "cast", "tanh") or graph.scaled(logits):
        steps.append(logits)
        logits = logits.all_input_nodes[0]
    casts = [step for step in steps if graph.op(step) == "cast"]
    is_exact = graph.is_layer(logits) and all(graph.is_cast(cast, dtype(logits)) for cast in casts)
    return logits if is_exact else None, steps[::-1]


def _on_features(graph: Graph, step: Any, x: Node, dim: int) -> tuple[Node, int]:
    """Does to the layer's input what a view does to its result. `dim` has the features, and has the classes there."""
    op, (source, *args) = graph.op(step), step.args
    if op == "permute":
        return graph.call(op, x, *args), args[0].index(dim)
    if op == "index":
        place = dim - sum(not isinstance(key, slice) for key in args[0][:dim])
        if isinstance(args[0][dim], slice) and holds(shape(step)[place] == shape(source)[dim]):
            return graph.call(op, x, (*args[0][:dim], slice(None), *args[0][dim + 1 :])), place
    if op == "reshape":
        sizes = shape(step)
        for place, size in enumerate(sizes):
            if same((math.prod(sizes[:place]), size), (math.prod(shape(source)[:dim]), shape(source)[dim])):
                return graph.reshaped(x, (*sizes[:place], shape(x)[dim], *sizes[place + 1 :])), place
    raise NoGain("its classes are not the output features of a layer")


def _fused(graph: Graph, node: Any, layer: Any, steps: list[Node], settings: Any) -> Node:
    x, weight, bias = layer.args
    dim, scale, cap = len(shape(x)) - 1, 1.0, None
    for step in steps:
        if scaled := graph.scaled(step):
            scale, cap = scale * scaled[1], cap and cap * scaled[1]
        elif graph.op(step) == "tanh":
            if cap is not None:
                raise NoGain("its logits are capped twice")
            cap = 1.0
        elif graph.op(step) not in ("cast", "contiguous"):
            x, dim = _on_features(graph, step, x, dim)
    rank = len(shape(x))
    if dim != min(1, rank - 1):
        raise NoGain("its classes are not the output features of a layer")
    if not math.isclose(scale, 1, rel_tol=1e-15):
        if dtype(x) == torch.float16:
            raise NoGain("scaling its float16 features in place of its logits could overflow or lose them")
        x, bias = graph.call("mul", x, scale), bias and graph.call("mul", bias, scale)
    x = graph.call("permute", x, (*[each for each in range(rank) if each != dim], dim))
    return graph.call(linear_loss, x, weight, bias, node.args[1], settings, cap, dtype(node))


def _unfused(graph: Graph, node: Any, layer: Any, steps: list[Node], settings: Any) -> Any:
    """For logits that are needed whole."""
    logits, target = node.args[:2]
    if len(shape(logits)) != 2:
        raise NoGain("its classes are not the last dimension of logits that are needed whole")
    if not graph.inductor:
        cast = logits.args[0] if graph.match(logits, "reshape") else logits
        if graph.match(cast, "cast") and dtype(cast) == torch.float32 and dtype(cast.args[0]) in HALF_DTYPES:
            logits = graph.reshaped(cast.args[0], shape(logits))
        return graph.call(loss, logits, target, settings, dtype(node))
    is_plain = (
        layer
        and all(graph.match(step, "reshape", "cast") for step in steps)
        and same(shape(logits)[1:], shape(layer)[-1:])
    )
    if not (is_plain and tail.may_start_at(graph, layer, node)):
        raise NoGain("its logits are used elsewhere too, or come from no linear layer, and Inductor fuses the rest")
    gains.check_product(layer)
    both = graph.call(logits_and_loss, *layer.args, target, settings, dtype(node))
    return dict(zip((layer, node), graph.items(both), strict=True))


def rewrite(graph: Graph, node: Any) -> Any:
    logits, target, weight, ignored, reduction, smoothing = node.args
    if is_float(target) or dtype(target) != torch.int64 or not is_float(node):
        raise NoGain("its targets are probabilities, which are as large as the logits")
    if not is_number(ignored):
        raise Leave("its ignore_index is not a constant")
    gains.check_dtype(logits)
    settings, (layer, steps) = (weight, ignored, reduction, fixed(smoothing)), _steps(graph, logits)
    if layer and accumulator(dtype(layer)) != accumulator(dtype(node)):
        layer = None
    if layer is None or any(len(each.users) > 1 for each in (layer, *steps)):
        return _unfused(graph, node, layer, steps, settings)
    gains.check_product(layer)
    return _fused(graph, node, layer, steps, settings)
