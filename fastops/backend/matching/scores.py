"""Reads attention's scores where they are written out: a product, with scales, a cap, biases and masks in any order."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching.masks import hiding_score
from fastops.backend.values import dtype, holds, is_float, is_number, is_tensor, rounded, same, shape, value


class Operand(NamedTuple):
    node: Any
    scores: Node  # which it broadcasts to; a reshape may follow
    factor: float = 1.0


class Scores(NamedTuple):
    """`cap * tanh(scale * q @ k / cap) + sum(biases)`, and `fill` wherever a mask hides."""

    product: Any
    q: Node
    k: Node  # transposed
    scale: float = 1.0
    factors: tuple[Node, ...] = ()  # of the scale, where Dynamo has made a number an input
    cap: float | None = None
    biases: tuple[Operand, ...] = ()
    masks: tuple[tuple[Operand, bool], ...] = ()  # each with the value by which it keeps a score
    fill: float | None = None
    casts: tuple[Node, ...] = ()


def _scaled(scores: Scores | None, factor: Any) -> Scores | None:
    if scores is None or scores.masks or is_tensor(factor):
        return None
    if not is_number(factor):
        return None if scores.biases or scores.cap else scores._replace(factors=(*scores.factors, factor))
    biases = tuple([bias._replace(factor=bias.factor * factor) for bias in scores.biases])
    return scores._replace(scale=scores.scale * factor, cap=scores.cap and scores.cap * factor, biases=biases)


def _number(graph: Graph, arg: Any) -> Any:
    """A constant, which may be held in a tensor."""
    op, args = graph.definition(arg)
    if op == "full" or (op == "cast" and graph.definition(args[0])[0] == "full"):
        number = args[1] if op == "full" else _number(graph, args[0])
        return rounded(number, dtype(arg))
    return arg if is_number(arg) else None


def _masked(graph: Graph, scores: Scores | None, mask: Operand, keeps: bool, fill: Any) -> Scores | None:
    fill = _number(graph, fill)
    if (
        scores is None
        or fill is None
        or not fill <= hiding_score(dtype(mask.scores))
        or scores.fill not in (None, fill)
        or dtype(mask.node) != torch.bool
    ):
        return None
    return scores._replace(masks=(*scores.masks, (mask, keeps)), fill=fill)


def read_scores(graph: Graph, node: Any, last: Node, depth: int = 0) -> Scores | None:
    """`last` is the softmax."""
    op = graph.op(node)
    if op is None or len(node.users) > 1 or depth > 16 or not is_float(node):
        return None
    if not (same(shape(node)[-2:], shape(last)[-2:]) and holds(value(node).numel() == value(last).numel())):
        return None
    args = node.args

    def inner(arg: Any) -> Any:
        return read_scores(graph, arg, last, depth + 1)

    if op == "matmul":
        return Scores(node, *args) if all(len(shape(arg)) >= 2 for arg in args) else None
    if op == "baddbmm" and is_number(args[3]):
        scores = _scaled(Scores(node, *args[1:3]), args[4])
        return scores and scores._replace(biases=(Operand(args[0], node, args[3]),) if args[3] else ())
    if op in ("reshape", "contiguous"):
        return inner(args[0])
    if op == "cast":
        scores = inner(args[0])
        return scores and scores._replace(casts=(*scores.casts, node))
    if op == "mul":
        first, second = args if is_tensor(args[0]) and _number(graph, args[0]) is None else args[::-1]
        return _scaled(inner(first), _number(graph, second) or second)
    if op == "div" and not is_tensor(divisor := _number(graph, args[1]) or args[1]) and divisor != 0:
        return _scaled(inner(args[0]), 1 / divisor if is_number(divisor) else graph.call("div", 1.0, divisor))
    if op == "tanh" and (scores := inner(args[0])) and not (scores.cap or scores.biases or scores.masks):
        return scores._replace(cap=1.0)
    if op == "masked_fill":
        return _masked(graph, inner(args[0]), Operand(args[1], node), False, args[2])
    if op == "where":
        keeps = _number(graph, args[2]) is not None
        return _masked(graph, inner(args[1 if keeps else 2]), Operand(args[0], node), keeps, args[2 if keeps else 1])
    if op in ("add", "sub"):
        for first, second in (args, args[::-1])[: 2 if op == "add" else 1]:
            # After a finite fill, a bias would tell apart the keys of a query that sees none.
            if is_float(second) and (scores := inner(first)) and scores.fill in (None, -torch.inf):
                return scores._replace(biases=(*scores.biases, Operand(second, node, 1 if op == "add" else -1)))
    return None
