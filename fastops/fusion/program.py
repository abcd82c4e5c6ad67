"""A finished graph, and its form as text.

The text is an argument of the op, so a compiled or exported graph carries all that it needs to run.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastops.fusion.graph import C_TYPES, LEAVES, Expr, Node
from fastops.fusion.primitives import PRIMITIVES

_DTYPES = {name: dtype for dtype, name in C_TYPES.items()}


class Output(NamedTuple):
    node: int
    dtype: torch.dtype  # It is rounded to this last, after any sum.


@dataclass(frozen=True, eq=False)
class Program:
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    slots: tuple[int, ...]  # of the tensors that it is called with; some may lend only their shape

    @classmethod
    def of(cls, outputs: Sequence[tuple[Expr, torch.dtype]], shaped_by: Iterable[int]) -> "Program":
        """Keeps only the nodes that lead to `outputs`."""
        everything = outputs[0][0].graph.nodes
        kept = ancestors(everything, [expr.index for expr, _ in outputs], for_gradient=True)
        renumbered = {old: new for new, old in enumerate(kept)}
        nodes = [everything[old] for old in kept]
        nodes = [node._replace(operands=tuple(renumbered[old] for old in node.operands)) for node in nodes]
        slots = {*shaped_by, *(int(node.value) for node in nodes if node.op == "tensor")}
        results = [Output(renumbered[expr.index], dtype) for expr, dtype in outputs]
        return cls(tuple(nodes), tuple(results), tuple(sorted(slots)))

    @functools.cached_property
    def steps(self) -> list[tuple[int, Node]]:
        """The nodes to evaluate, in order, with their numbers."""
        return [(index, self.nodes[index]) for index in ancestors(self.nodes, [node for node, _ in self.outputs])]

    def leaves(self, kind: str) -> list[Node]:
        return [node for _, node in self.steps if node.op == kind]

    @functools.cached_property
    def text(self) -> str:
        nodes = [[node.op, C_TYPES[node.dtype], node.operands, node.value] for node in self.nodes]
        outputs = [[node, C_TYPES[dtype]] for node, dtype in self.outputs]
        return json.dumps([nodes, outputs, self.slots], separators=(",", ":"))


def ancestors(nodes: Sequence[Node], roots: Iterable[int], for_gradient: bool = False) -> list[int]:
    found = set(roots)
    for index in reversed(range(len(nodes))):
        if index in found:
            node = nodes[index]
            found.update(node.operands[:1] if node.op == "curve" and not for_gradient else node.operands)
    return sorted(found)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """The text may come from a file. Only names from our tables, and numbers, get through."""
    try:
        nodes, outputs, slots = json.loads(text)
        slots = tuple(_index(slot) for slot in slots)
        nodes = tuple(_parse_node(index, slots, *fields) for index, fields in enumerate(nodes))
        return Program(nodes, tuple(Output(_index(node, len(nodes)), _DTYPES[name]) for node, name in outputs), slots)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError("fastops.fuse: the program is damaged, or from another version of fastops") from error


def _index(value: Any, limit: float = float("inf")) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"{value!r} is out of range")
    return value


def _parse_node(index: int, slots: tuple[int, ...], op: str, dtype: str, operands: Any, value: Any) -> Node:
    if (op not in PRIMITIVES and op not in LEAVES) or not isinstance(value, int | float):
        raise ValueError(f"node {index} is unknown")
    if op == "tensor" and value not in slots:
        raise ValueError(f"node {index} reads no argument")
    value = value if op == "constant" else _index(value)
    return Node(op, _DTYPES[dtype], tuple(_index(operand, index) for operand in operands), value)
