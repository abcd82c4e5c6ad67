"""Elementwise arithmetic as a polynomial, so that a pattern holds however its terms and factors are arranged."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.values import is_float, is_number

Monomial = frozenset[tuple[Node, float]]  # tensors, each with its exponent
# Terms that cancel stay, with a zero, since an infinity in them would not cancel.
Polynomial = dict[Monomial, float]

_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow", "cast", *_EXPONENTS)
_DEEPEST, _MOST_TERMS = 12, 16


def monomial(*factors: Node | tuple[Node, float]) -> Monomial:
    return frozenset(factor if isinstance(factor, tuple) else (factor, 1) for factor in factors)


def _sum(first: Polynomial, second: Polynomial) -> Polynomial:
    return {term: first.get(term, 0) + second.get(term, 0) for term in first | second}


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, a in first.items():
        for right, b in second.items():
            exponents = dict(left)
            for atom, exponent in right:
                exponents[atom] = exponents.get(atom, 0) + exponent
            total = _sum(total, {frozenset(exponents.items()): a * b})
    return total


def _power(base: Polynomial, exponent: float) -> Polynomial | None:
    if exponent in (2, 3):
        return _product(base, base if exponent == 2 else _product(base, base))
    if len(base) != 1:
        return None
    ((term, coefficient),) = base.items()
    # The root of a square or of a product is not the product of the roots.
    is_safe = exponent == -1 or (coefficient > 0 and [power for _, power in term] in ([], [1]))
    powers = frozenset((atom, power * exponent) for atom, power in term)
    return {powers: coefficient**exponent} if is_safe and coefficient != 0 else None


def expand(graph: Graph, node: Any, floor: torch.dtype, is_atom: Callable[[Node], bool], depth: int = 0) -> Polynomial:
    """Casts vanish if they round no more than one to `floor`."""
    if is_number(node):
        return {monomial(): node}
    op, atom = graph.op(node), {monomial(node): 1.0}
    if op not in ARITHMETIC or is_atom(node) or not is_float(node) or depth > _DEEPEST:
        return atom
    if op == "cast":
        return expand(graph, node.args[0], floor, is_atom, depth) if graph.is_cast(node, floor) else atom
    first, *rest = [expand(graph, arg, floor, is_atom, depth + 1) for arg in node.args]
    result: Polynomial | None
    if op in ("add", "sub"):
        result = _sum(first, _product(rest[0], {monomial(): 1 if op == "add" else -1}))
    elif op in ("mul", "div", "neg"):
        factor = {monomial(): -1.0} if op == "neg" else rest[0] if op == "mul" else _power(rest[0], -1)
        result = factor and _product(first, factor)
    else:
        exponent = node.args[1] if op == "pow" else _EXPONENTS[str(op)]
        result = _power(first, exponent) if is_number(exponent) else None
    return result if result and len(result) <= _MOST_TERMS else atom


def agree(first: Polynomial, second: Polynomial, dtype: torch.dtype) -> bool:
    """As far as `dtype`, or float32 for a half type, can tell their coefficients apart."""
    tolerance = 2 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    return first.keys() == second.keys() and all(math.isclose(first[t], second[t], rel_tol=tolerance) for t in first)


def enclosing(graph: Graph, node: Node) -> Iterator[Node]:
    """The ever larger arithmetic expressions that are this node's only use."""
    for _ in range(_DEEPEST):
        node = graph.user(node, *ARITHMETIC)
        if node is None:
            return
        yield node
