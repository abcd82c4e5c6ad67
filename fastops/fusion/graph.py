"""The expression graph. Equal nodes are merged as they are added."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Union

import numpy
import torch

from fastops.ops.core.dtypes import HALF_DTYPES

Number = bool | int | float
Term = Union["Expr", Number]

C_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8",
    torch.int8: "int8",
    torch.int16: "int16",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
# The value of a constant is itself. That of the others is a slot among the arguments of their kind.
LEAVES = ("tensor", "integer", "real", "constant")
_COMPARISONS = ("lt", "le", "eq", "ne")
_COMMUTATIVE = ("add", "mul", "eq", "ne", "and", "or", "xor")


class Node(NamedTuple):
    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()  # earlier nodes
    value: Number = 0


def register_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half types are only loaded, stored and rounded to. Their arithmetic is float32's."""
    return torch.float32 if dtype in HALF_DTYPES else dtype


def _identity(node: Node) -> tuple[Node, str]:
    """The text tells 0.0 from -0.0, and makes NaN equal to itself."""
    return node._replace(value=0), repr(node.value)


class Graph:
    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._indices = {_identity(node): index for index, node in enumerate(self.nodes)}

    def add(self, node: Node) -> "Expr":
        index = self._indices.setdefault(_identity(node), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Expr(self, index)

    def constant(self, value: Number, dtype: torch.dtype) -> "Expr":
        if dtype == torch.float32:
            with numpy.errstate(over="ignore"):
                value = numpy.float32(value).item()
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        return self.add(Node("constant", dtype, value=kind(value)))


@dataclass(frozen=True)
class Expr:
    """A node, with operators that add more. Nothing is promoted here: a number takes the dtype beside it."""

    graph: Graph
    index: int

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.index]

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def constant(self) -> Number | None:
        return self.node.value if self.node.op == "constant" else None

    def like(self, term: Term) -> "Expr":
        return term if isinstance(term, Expr) else self.graph.constant(term, self.dtype)

    def apply(self, op: str, *others: Term) -> "Expr":
        operands = [self.index, *(self.like(other).index for other in others)]
        if op in _COMMUTATIVE:
            operands.sort()
        return self.graph.add(Node(op, torch.bool if op in _COMPARISONS else self.dtype, tuple(operands)))

    def where(self, condition: "Expr", otherwise: Term) -> "Expr":
        return self.graph.add(Node("where", self.dtype, (condition.index, self.index, self.like(otherwise).index)))

    def zero_where(self, condition: "Expr") -> "Expr":
        return self.like(0).where(condition, self)

    def cast(self, dtype: torch.dtype) -> "Expr":
        if dtype == self.dtype:
            return self
        if self.constant is not None and dtype in (torch.float32, torch.float64):
            return self.graph.constant(self.constant, dtype)
        through_float = torch.float32 not in (dtype, self.dtype) and (dtype in HALF_DTYPES or self.dtype in HALF_DTYPES)
        source = self.cast(torch.float32) if through_float else self
        return self.graph.add(Node("cast", dtype, (source.index,)))

    def __add__(self, other: Term) -> "Expr":
        return self.apply("add", other)

    def __sub__(self, other: Term) -> "Expr":
        return self.apply("sub", other)

    def __rsub__(self, other: Number) -> "Expr":
        return self.like(other) - self

    def __mul__(self, other: Term) -> "Expr":
        return self if self.like(other).constant == 1 else self.apply("mul", other)

    def __truediv__(self, other: Term) -> "Expr":
        return self if self.like(other).constant == 1 else self.apply("div", other)

    def __neg__(self) -> "Expr":
        return self.apply("neg")

    def __lt__(self, other: Term) -> "Expr":
        return self.apply("lt", other)

    def __le__(self, other: Term) -> "Expr":
        return self.apply("le", other)

    def __gt__(self, other: Term) -> "Expr":
        return self.like(other) < self

    def __ge__(self, other: Term) -> "Expr":
        return self.like(other) <= self

    def __and__(self, other: "Expr") -> "Expr":
        return self.apply("and", other)
