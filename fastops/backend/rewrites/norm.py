"""LayerNorm and RMSNorm, called or written out, with the sum before them and the cast after."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.algebra import agree, enclosing, expand, monomial
from fastops.backend.matching.epilogues import any_layout, as_rows, narrowed
from fastops.backend.values import NoGain, dtype, fixed, holds, is_float, is_tensor, same, shape, value

OPS, KERNELS = ("layer_norm", "rms_norm", "mean", "var"), ("norm",)

_WIDEST = 16384  # Backward is slow beyond.


class _Norm(NamedTuple):
    last: Node
    x: Any
    is_centered: bool
    rank: int
    weight: Any
    bias: Any
    eps: Any


def norm(
    x: Tensor, update: Any, is_centered: bool, rank: int, weight: Any, bias: Any, eps: Any, to: torch.dtype
) -> Any:
    """With an update, it is that of the sum, and the sum is a second result."""
    inputs = [as_rows(x)] if update is None else [as_rows(x), as_rows(update)]
    functions: Any = (F.layer_norm, F.add_layer_norm) if is_centered else (F.rms_norm, F.add_rms_norm)
    parameters = (weight, bias) if is_centered else (weight,)
    return functions[update is not None](*inputs, x.shape[-rank:], *parameters, eps, out_dtype=to)


def _over_rows(graph: Graph, node: Any, op: str) -> Any:
    """What it reduces, if that is along the last dimension, which it keeps."""
    args = graph.match(node, op)
    is_biased = op == "mean" or (args and args[2] is False)
    return (
        graph.unwidened(args[0])
        if args and list(args[1]) == [len(shape(args[0])) - 1] and args[-1] and is_biased
        else None
    )


def _uncentered(graph: Graph, node: Any) -> Any:
    """`x`, if the node is `x - x.mean(-1, keepdim=True)`."""
    args = graph.match(node, "sub")
    x = graph.unwidened(args[0]) if args and is_float(args[0]) else None
    return x if x and x is _over_rows(graph, args[1], "mean") else None


def _deviations(graph: Graph, node: Any) -> list[Any]:
    """The tensors of which this node is the mean square."""
    if x := _over_rows(graph, node, "var"):
        users = [user for each in (x, node.args[0]) for user in each.users]
        return [user for user in users if _uncentered(graph, user) is x]
    squares = _over_rows(graph, node, "mean")
    args = graph.match(squares, "square", "pow", "mul")
    if not args or not is_float(args[0]):
        return []
    is_square = len(args) == 1 or (args[1] == 2 if graph.op(squares) == "pow" else args[1] is args[0])
    return [graph.unwidened(args[0])] if is_square else []


def _affine(graph: Graph, outer: Node, deviation: Node, variance: Node) -> tuple[Any, Any] | None:
    """The weight and the bias, if `outer` is `deviation / sqrt(variance) * weight + bias`. Either may be None."""

    def is_row(each: Node) -> bool:
        width = shape(deviation)[-1]
        return is_float(each) and holds(value(each).numel() == width) and same(shape(each)[-1:], [width])

    floor = min(dtype(_uncentered(graph, deviation) or deviation), dtype(outer), key=lambda each: each.itemsize)
    terms = expand(graph, outer, floor, lambda each: each in (deviation, variance) or is_row(each))
    normed = monomial(deviation, (variance, -0.5))
    weight = next((atom for term in terms if term > normed for atom, _ in term - normed), None)
    bias = next((atom for term in terms if not term >= normed for atom, _ in term), None)
    expected = [normed | monomial(weight) if weight else normed, *([monomial(bias)] if bias else [])]
    are_rows = all(is_row(each) and each not in (deviation, variance) for each in (weight, bias) if each)
    fits = agree(terms, dict.fromkeys(expected, 1.0), dtype(outer)) and same(shape(outer), shape(deviation))
    return (weight, bias) if fits and are_rows else None


def _written_out(graph: Graph, node: Node) -> _Norm | None:
    """The longest expression around this mean square that is a norm."""
    variance = graph.user(node, "add")
    if not variance or is_tensor(eps := variance.args[variance.args[0] is node]):
        return None
    for deviation in _deviations(graph, node):
        x = _uncentered(graph, deviation)
        for outer in reversed(list(enclosing(graph, variance))):
            affine = _affine(graph, outer, deviation, variance)
            if affine and (x or not affine[1]):  # RMSNorm has no bias.
                return _Norm(outer, x or deviation, x is not None, 1, *affine, eps)
    return None


def _called(graph: Graph, node: Any) -> _Norm:
    x, sizes, weight, *bias, eps = node.args
    if eps is None:
        eps = torch.finfo(torch.promote_types(dtype(x), torch.float32)).eps
    return _Norm(node, graph.unwidened(x), bool(bias), len(sizes), weight, bias[0] if bias else None, eps)


def rewrite(graph: Graph, node: Node) -> Any:
    found = _written_out(graph, node) if graph.op(node) in ("mean", "var") else _called(graph, node)
    if found is None:
        return None
    x, last = any_layout(graph, found.x), narrowed(graph, found.last)
    gains.check_dtype(last)
    gains.check_unfused(graph, last)
    if graph.inductor and graph.is_layer(root := graph.root(x)) and not same(shape(root)[-1:], shape(x)[-1:]):
        raise NoGain("Inductor reads each head where it lies, and our kernel would need a copy")
    if gains.is_cuda(x) and not (gains.has_whole_vectors(x) and holds(shape(x)[-1] <= _WIDEST)):
        raise NoGain("its rows are too long, or are not whole vectors")
    if dtype(last) == torch.float64:
        x = graph.cast(x, dtype(last))
    parameters = [each and graph.reshaped(each, shape(x)[-found.rank :]) for each in (found.weight, found.bias)]
    settings = (found.is_centered, found.rank, *parameters, fixed(found.eps), dtype(last))
    addends = graph.match(x, "add")
    if addends and all(is_float(each) and same(shape(each), shape(x)) for each in addends):
        y, total = graph.items(graph.call(norm, *addends, *settings))
        return {last: y, x: total}
    return {last: graph.call(norm, x, None, *settings)}
