"""Rotary position embedding, of halves or of neighbours, in either of its two usual forms:

x * cos + join(-second, first) * sin
join(first * cos - second * sin, second * cos + first * sin)
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.algebra import Polynomial, expand, monomial
from fastops.backend.matching.epilogues import narrowed
from fastops.backend.matching.views import view_of
from fastops.backend.values import NoGain, can_hold, dtype, holds, is_float, is_tensor, same, shape, value
from fastops.backend.vocabulary import POINTWISE

OPS, KERNELS = ("cat", "stack"), ("rope",)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, heads: int | None) -> Tensor:
    return F.rope(x, cos, sin, interleaved=interleaved, heads=heads)


def _pair_keys(size: int, interleaved: bool) -> list[Any]:
    slices = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(size // 2), slice(size // 2, None))
    return [(..., each) for each in slices]


def _whole(graph: Graph, pair: list[Node], joined: Node, interleaved: bool) -> Any:
    """The tensor of which these are the first and the second of each pair."""
    x: Any = pair[0]
    while graph.op(x) and graph.is_view(x):
        x = x.args[0]
        if is_float(x) and same(shape(x), shape(joined)):
            views = [view_of(graph, half, stop=x) for half in pair]
            keys = _pair_keys(int(shape(x)[-1]), interleaved)
            if all(view.root is x and view.selects(key) for view, key in zip(views, keys, strict=True)):
                return x
    return None


def _is_paired(graph: Graph, table: Any, interleaved: bool, depth: int = 16) -> bool:
    """Whether it has the same value for both members of each pair."""
    if not is_tensor(table) or all(holds(size == 1) for size in shape(table)[-1:]):
        return True
    op, args = graph.definition(table if depth else None)
    last = len(shape(table)) - 1
    if op == "cat" and args[1] == last:
        return not interleaved and len(args[0]) == 2 and args[0][0] is args[0][1]
    if op == "repeat_interleave" and args[2] == last:
        return interleaved and args[1] == 2
    if op in POINTWISE or op == "pointwise":
        return all(_is_paired(graph, arg, interleaved, depth - 1) for arg in table.all_input_nodes)
    keeps_rows = op in ("alias", "contiguous", "reshape", "expand")
    keeps_rows |= (op == "permute" and args[1][-1] == last) or (op == "index" and isinstance(args[1][-1], slice))
    keeps_rows |= op == "take" and len(args[1]) < len(shape(args[0]))
    is_as_wide = keeps_rows and same(shape(args[0])[-1:], shape(table)[-1:])
    return is_as_wide and _is_paired(graph, args[0], interleaved, depth - 1)


def _terms(graph: Graph, node: Any, operands: Any) -> Polynomial:
    """One sum of products, and nothing inside the factors."""
    products = graph.match(node, "add", "sub") or ()
    factors = {factor for each in products for factor in graph.match(each, "mul") or ()}
    return expand(
        graph, node, torch.float64, lambda each: each in operands or (each in factors and graph.op(each) != "neg")
    )


def _atoms(terms: Polynomial) -> set[Node]:
    return {atom for term in terms for atom, _ in term}


def _with_full_tables(graph: Graph, parts: Any, joined: Node, interleaved: bool) -> Iterator[Any]:
    product = graph.user(joined, "mul")
    total = product and graph.user(product, "add")
    negated = graph.match(parts[0], "neg")
    if total and negated and (x := _whole(graph, [parts[1], negated[0]], joined, interleaved)):
        terms, sin = _terms(graph, total, (x, joined)), product.args[product.args[0] is joined]
        for cos in _atoms(terms) - {x, joined}:
            if is_float(sin) and terms == {monomial(x, cos): 1, monomial(joined, sin): 1}:
                if not all(_is_paired(graph, table, interleaved) for table in (cos, sin)):
                    raise NoGain("its tables come from outside the graph, and may differ within a pair")
                key = _pair_keys(int(shape(x)[-1]), interleaved)[0][1]
                halves = [
                    graph.call("index", each, (*[slice(None)] * (len(shape(each)) - 1), key)) for each in (cos, sin)
                ]
                yield total, x, *halves


def _with_half_tables(graph: Graph, parts: Any, joined: Node, interleaved: bool) -> Iterator[Any]:
    first, second = [_terms(graph, part, ()) for part in parts]
    positive, negative = ([term for term, sign in first.items() if sign == each] for each in (1, -1))
    if [len(term) for term in positive + negative] != [2, 2] or not (positive and negative):
        return
    products = [[atom for atom, _ in term] for term in positive + negative]
    for a, cos in (products[0], products[0][::-1]):
        for b, sin in (products[1], products[1][::-1]):
            is_rotation = first == {monomial(a, cos): 1, monomial(b, sin): -1}
            is_rotation = is_rotation and second == {monomial(b, cos): 1, monomial(a, sin): 1}
            if is_rotation and (x := _whole(graph, [a, b], joined, interleaved)):
                yield joined, x, cos, sin


def _by_position(graph: Graph, x: Node, tables: list[Any]) -> tuple[tuple[int, ...], list[Any]]:
    """The order of `x` with its heads third, and the tables as [batch, length, pairs]."""
    sizes = [(1,) * (4 - len(shape(table))) + shape(table) for table in tables]
    heads = next((dim for dim in (1, 2) if all(holds(each[dim] == 1) for each in sizes)), None)
    if heads is None or any(value(table).requires_grad or not is_float(table) for table in tables):
        raise NoGain("its tables are trained, or differ between heads")
    batch = 1 if all(holds(each[0] == 1) for each in sizes) else shape(x)[0]
    rows = [
        graph.reshaped(table, (each[0], each[3 - heads], each[3])) for table, each in zip(tables, sizes, strict=True)
    ]
    full = (batch, shape(x)[3 - heads], shape(x)[3] // 2)
    return (0, 3 - heads, heads, 3), [graph.call("expand", each, full) for each in rows]


def rewrite(graph: Graph, node: Any) -> Any:
    (parts, dim), interleaved = node.args, graph.op(node) == "stack"
    if len(parts) != 2 or dim != len(shape(node)) - 1 or not same(shape(parts[0]), shape(parts[1])):
        return None
    joined = graph.user(node, "reshape") if interleaved else node
    sizes = shape(parts[0])
    if not joined or len(sizes) != 4 or not same(shape(joined), (*sizes[:3], 2 * sizes[3])):
        return None
    forms = (form(graph, parts, joined, interleaved) for form in (_with_full_tables, _with_half_tables))
    last, x, *tables = next((found for form in forms for found in form), (None, None))
    if last is None or not same(shape(last), shape(x)):
        return None
    last = narrowed(graph, last)
    source = graph.uncast(x, dtype(last))
    if not can_hold(dtype(last), dtype(source)) and not can_hold(dtype(source), dtype(last)):
        return None
    x = source if can_hold(dtype(source), dtype(last)) else graph.cast(source, dtype(last))
    gains.check_dtype(x)
    if graph.inductor and graph.op(view_of(graph, x).root) != "linear":
        raise NoGain("Inductor fuses it with what comes before")
    order, tables = _by_position(graph, x, tables)
    y = graph.call(rope, graph.call("permute", x, order), *tables, interleaved, None)
    return {last: graph.cast(graph.call("permute", y, order), dtype(last))}
