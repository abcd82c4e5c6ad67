"""Turns attention's masks and biases into options of flash_attention: a band, a key mask, and what stays dense."""

import math
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching.elements import Index, broadcast, element, symbolic, through_view, triangle
from fastops.backend.values import can_hold, dtype, holds, is_float, is_tensor, rounded, same, shape

_INDEX = _, _HEAD, _QUERY, _KEY = sympy.symbols("batch head query key", integer=True, nonnegative=True)


class Masking(NamedTuple):
    before: int | None = None  # how many keys a query sees on each side of its own, with the last two aligned
    after: int | None = None
    key_mask: Any = None
    dense: Any = None  # boolean or additive


class _Bias(NamedTuple):
    visible: Any  # the condition
    is_zero: bool  # wherever that holds
    is_infinite: bool = True  # wherever it does not


def hiding_score(dtype: torch.dtype) -> float:
    """This and less has no weight beside a real score. If it is finite, a query that sees no other weighs all alike."""
    return max(-1e9, torch.finfo(dtype).min)


def _choice(condition: Any, first: _Bias, second: _Bias) -> _Bias:
    visible = sympy.to_nnf(sympy.ITE(condition, first.visible, second.visible))
    return _Bias(visible, first.is_zero and second.is_zero, first.is_infinite and second.is_infinite)


def _constant(number: float, dtypes: tuple[torch.dtype, ...]) -> _Bias:
    number = rounded(number, *dtypes[::-1])  # float32's lowest number is -inf in bfloat16.
    is_hiding = bool(dtypes) and number <= hiding_score(dtypes[-1])
    return _Bias(sympy.false, True, number == -math.inf) if is_hiding else _Bias(sympy.true, number == 0)


def _bias(graph: Graph, node: Any, index: Index, dtypes: tuple[torch.dtype, ...] = (), depth: int = 0) -> _Bias:
    """`dtypes` are those that the value passes through on its way to the scores, the last first."""
    if not is_tensor(node):
        return _constant(node, dtypes) if type(node) in (int, float) else _Bias(sympy.true, False)
    op, args = graph.definition(node if is_float(node) and depth < 24 else None)

    def at(arg: Any, place: Index = index) -> _Bias:
        return _bias(graph, arg, broadcast(arg, place), (*dtypes, dtype(node)), depth + 1)

    if op and (source := through_view(graph, node, index)):
        return at(*source)
    if op in ("cast", "full"):
        return at(args[op == "full"])
    if op in ("tril", "triu"):
        return _choice(triangle(op, args[1], index), at(args[0]), at(0))
    if op in ("where", "masked_fill"):
        condition, first, second = args if op == "where" else (args[1], args[2], args[0])
        if dtype(condition) == torch.bool:
            return _choice(element(graph, condition, broadcast(condition, index)), at(first), at(second))
    if op == "sub":  # Nothing hides by being subtracted, unless it is huge.
        return at(args[0])._replace(is_zero=False)
    if op == "add":
        first, second = map(at, args)
        is_infinite = first.is_infinite and second.is_infinite
        return _Bias(first.visible & second.visible, first.is_zero and second.is_zero, is_infinite)
    return _Bias(sympy.true, False)


def _conditions(visible: Any) -> list[Any]:
    """Those that must all hold."""
    conditions = []
    for each in sympy.And.make_args(sympy.to_nnf(visible)):
        is_distance = isinstance(each, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt) and isinstance(each.lts, sympy.Abs)
        below = sympy.Le if isinstance(each, sympy.Le | sympy.Ge) else sympy.Lt
        conditions += [below(sign * each.lts.args[0], each.gts) for sign in (1, -1)] if is_distance else [each]
    return [each for each in conditions if each is not sympy.true]


def _band(visible: Any, queries: Any, keys: Any) -> tuple[int | None, int | None, list[Any]]:
    """How far queries see before and after themselves, and the conditions that this does not express."""
    reach: dict[int, int] = {}
    others = []
    ahead = _KEY - _QUERY - symbolic(keys - queries)
    for condition in _conditions(visible):
        side = None
        if isinstance(condition, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
            slack = sympy.expand(condition.gts - condition.lts - int(isinstance(condition, sympy.Lt | sympy.Gt)))
            limits = {sign: sympy.expand(slack + sign * ahead) for sign in (-1, 1)}
            side = next(((sign, int(limit)) for sign, limit in limits.items() if limit.is_Integer and limit >= 0), None)
        if side:
            reach[side[0]] = min(side[1], reach.get(side[0], side[1]))
        else:
            others.append(condition)
    return reach.get(-1), reach.get(1), others


def can_blind(graph: Graph, keep: Node, scores: tuple[Any, ...]) -> bool:
    """Whether this boolean mask may leave a query no key."""
    others = _band(element(graph, keep, broadcast(keep, _INDEX)), *scores[2:])[2]
    return bool(others) or not holds(scores[3] >= scores[2])


def masking(graph: Graph, mask: Node | None, scores: tuple[Any, ...]) -> Masking:
    """`mask` has four dimensions and broadcasts to `scores`. It is True for a visible key, or else it is added."""
    if mask is None:
        return Masking()
    index, is_boolean = broadcast(mask, _INDEX), dtype(mask) == torch.bool
    visible, is_zero, is_infinite = (
        _Bias(element(graph, mask, index), True) if is_boolean else _bias(graph, mask, index)
    )
    before, after, others = _band(visible, *scores[2:])
    # A finite score hides a key only beside a better one, which other masks and biases may take away.
    if not is_infinite and (others or not is_zero or not holds(scores[3] >= scores[2])):
        return Masking(dense=unexpanded(graph, mask))
    if not is_zero or any(condition.has(_QUERY, _HEAD) for condition in others):
        return Masking(before, after, dense=unexpanded(graph, mask))
    if not others:
        return Masking(before, after)
    # A key that no query sees is padding, or else outside every query's band.
    keep = unexpanded(graph, mask)
    keep = keep if is_boolean else graph.call("ne", keep, -math.inf)
    rows = graph.call("index", keep, (slice(None), 0, slice(None), slice(None)))
    return Masking(before, after, graph.call("expand", graph.call("any", rows, 1), (scores[0], scores[3])))


def unexpanded(graph: Graph, mask: Any, depth: int = 0) -> Node:
    """The kernels are quicker on a mask that they know to be shared, and so is the sum of its gradient."""

    def narrowed(x: Any) -> Any:
        if not (is_tensor(x) and shape(x)):  # A tensor without dimensions has another rule for dtypes.
            return x
        return unexpanded(graph, graph.reshaped(x, (1,) * (4 - len(shape(x))) + shape(x)), depth + 1)

    if depth < 8 and (operands := graph.match(mask, "where", "add", "and", "or")):
        source = graph.call(graph.ops[mask], *map(narrowed, operands))
    elif (inner := graph.match(mask, "expand", "cast", "contiguous")) and (
        graph.op(mask) != "cast" or can_hold(dtype(inner[0]), dtype(mask))
    ):
        source = narrowed(inner[0]) if shape(inner[0]) else graph.reshaped(inner[0], (1,) * 4)
    else:
        return mask
    return mask if same(shape(source), shape(mask)) else graph.cast(source, dtype(mask))
