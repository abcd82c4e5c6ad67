"""One element of a tensor, as a sympy expression of its index. So a mask is known for a band at any length."""

from typing import Any

import sympy
import torch
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.values import dtype, holds, is_tensor, rounded, shape, value
from fastops.backend.vocabulary import POINTWISE

Index = tuple[Any, ...]

_ARITHMETIC = {"add": sympy.Add, "sub": lambda a, b: a - b, "mul": sympy.Mul, "neg": lambda a: -a, "abs": sympy.Abs}
_COMPARISONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
_LOGIC = {"and": sympy.And, "or": sympy.Or, "logical_not": sympy.Not}
_INDEX_DTYPES = (torch.int64, torch.int32)
_DEEPEST = 48


def symbolic(size: Any) -> Any:
    size = value(size)
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else sympy.sympify(size)


def broadcast(node: Any, index: Index) -> Index:
    """The index into an operand, for one into the result."""
    sizes = shape(node) if is_tensor(node) else ()
    places = index[len(index) - len(sizes) :]
    return tuple([sympy.S.Zero if holds(size == 1) else place for size, place in zip(sizes, places, strict=True)])


def through_view(graph: Graph, node: Node, index: Index) -> tuple[Node, Index] | None:
    """The same element, in the tensor that this one is a view of."""
    op, args = graph.definition(node)
    if op in ("alias", "contiguous", "expand"):
        return args[0], broadcast(args[0], index)
    if op == "permute":
        return args[0], tuple([index[args[1].index(dim)] for dim in range(len(index))])
    if op == "reshape":  # Only by dimensions of size 1.
        ours, theirs = ([size for size in shape(each) if not holds(size == 1)] for each in (node, args[0]))
        if len(ours) == len(theirs) and all(holds(a == b) for a, b in zip(ours, theirs, strict=True)):
            places = iter([place for size, place in zip(shape(node), index, strict=True) if not holds(size == 1)])
            return args[0], tuple([sympy.S.Zero if holds(size == 1) else next(places) for size in shape(args[0])])
    if op == "index":
        starts = [(key.start or 0) if isinstance(key, slice) else key for key in args[1]]
        if all(holds(value(start) >= 0) for start in starts):
            places = iter(index)
            steps = [next(places) * symbolic(key.step or 1) if isinstance(key, slice) else 0 for key in args[1]]
            return args[0], tuple([symbolic(start) + step for start, step in zip(starts, steps, strict=True)])
    return None


def element(graph: Graph, node: Any, index: Index, depth: int = 0) -> Any:
    """Exact for booleans, constants and the arithmetic of indices. All else is an unknown function of what it reads."""
    if not is_tensor(node):
        return symbolic(node)
    op, args = graph.definition(node if depth < _DEEPEST else None)

    def at(arg: Any, place: Index = index) -> Any:
        return element(graph, arg, broadcast(arg, place), depth + 1)

    if op and (source := through_view(graph, node, index)):
        return at(*source)
    if op == "full":
        return sympy.sympify(rounded(args[1], dtype(node)) if abs(args[1]) < 2**53 else args[1])
    if op == "arange" and dtype(node) in _INDEX_DTYPES:
        return symbolic(args[0]) + index[0] * symbolic(args[2])
    if op == "take":
        rank = len(index) - (len(shape(args[0])) - len(args[1]))
        places = [at(each, index[:rank]) for each in args[1]]
        if all(place.is_nonnegative for place in places):
            return at(args[0], (*places, *index[rank:]))
    if op in ("tril", "triu"):
        kept, inner = triangle(op, args[1], index), at(args[0])
        return kept & inner if dtype(node) == torch.bool else sympy.Piecewise((inner, kept), (0, True))
    if op == "cumsum" and at(args[0], _moved(index, args[1], sympy.Dummy(integer=True))) in (0, sympy.false):
        return sympy.S.Zero
    if op == "diff" and args[1] == 1 and is_tensor(args[3]) and dtype(node) in _INDEX_DTYPES:
        x, _, dim, first = args
        start, place = _moved(index, dim, sympy.S.Zero), sympy.Dummy(integer=True, nonnegative=True)
        step = at(x, _moved(index, dim, place + 1)) - at(x, _moved(index, dim, place))
        if step.is_Integer and holds(shape(first)[dim] == 1) and step == at(x, start) - at(first, start):
            return step
    if op in POINTWISE:
        operands = [at(arg) for arg in args if isinstance(arg, Node | int | float)]
        result = _pointwise(node, str(op), args, operands)
        if result is not None:
            return result
        index = tuple(map(_as_number, operands))
    unknown = sympy.Function(f"{node.name}_{id(node)}", integer=dtype(node) in _INDEX_DTYPES or None)(*index, 0)
    return sympy.Ne(unknown, 0) if dtype(node) == torch.bool else unknown


def triangle(op: Any, diagonal: Any, index: Index) -> Any:
    distance = index[-1] - index[-2]
    return distance <= symbolic(diagonal) if op == "tril" else distance >= symbolic(diagonal)


def _moved(index: Index, dim: int, place: Any) -> Index:
    return (*index[:dim], place, *index[dim + 1 :])


def _is_logical(x: Any) -> bool:
    return not isinstance(x, sympy.Expr)


def _as_number(x: Any) -> Any:
    return sympy.Piecewise((1, x), (0, True)) if _is_logical(x) else x


def _pointwise(node: Node, op: str, args: Any, operands: list[Any]) -> Any:
    if op in _LOGIC and all(map(_is_logical, operands)):
        return _LOGIC[op](*operands)
    if op == "logical_not" or (op == "cast" and dtype(node) == torch.bool):
        return _compare("eq" if op == "logical_not" else "ne", _as_number(operands[0]), sympy.S.Zero)
    if op == "cast" and (_is_logical(operands[0]) or _takes_only_0_and_1(operands[0])):
        return _as_number(operands[0])
    if op == "cast":
        return operands[0] if dtype(node) == torch.int64 and dtype(args[0]) in _INDEX_DTYPES else None
    if op in _COMPARISONS:
        # A comparison with a float rounds the integer.
        is_exact = all(each.is_integer or _takes_only_0_and_1(each) for each in map(_as_number, operands))
        is_rounded = any(is_tensor(arg) and dtype(arg).is_floating_point for arg in args)
        is_small = all(map(_takes_only_0_and_1, map(_as_number, operands)))
        return _compare(op, *map(_as_number, operands)) if is_small or (is_exact and not is_rounded) else None
    if op in _ARITHMETIC and dtype(node) in _INDEX_DTYPES and not any(map(_is_logical, operands)):
        return _ARITHMETIC[op](*operands)
    return None


def _takes_only_0_and_1(x: Any) -> bool:
    options = [piece for piece, _ in x.args] if isinstance(x, sympy.Piecewise) else [x]
    return all(option.is_Number and float(option) in (0, 1) for option in options)


def _compare(op: str, left: Any, right: Any) -> Any:
    if isinstance(left, sympy.Piecewise) and len(left.args) == 2:
        (first, condition), (second, _) = left.args
        return sympy.to_nnf(sympy.ITE(condition, _compare(op, first, right), _compare(op, second, right)))
    return _COMPARISONS[op](*[sympy.Integer(x) if x.is_Number and x % 1 == 0 else x for x in (left, right)])
