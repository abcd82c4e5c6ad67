"""Reverse-mode differentiation of a program, into another program."""

import functools
from typing import NamedTuple

import torch

from fastops.fusion.graph import Expr, Graph, Node, register_dtype
from fastops.fusion.primitives import PRIMITIVES
from fastops.fusion.program import Program


class Backward(NamedTuple):
    """Positions count among the tensors of the forward program."""

    program: Program  # takes the tensors that it `reads`, then the incoming gradients
    reads: tuple[int, ...]
    yields: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def differentiate(forward: Program, wanted: tuple[int, ...], incoming: tuple[int, ...]) -> Backward | None:
    """The gradients of the `wanted` tensors, from those of the `incoming` outputs. None if no path joins them.

    What it needs of the forward pass is computed again, which costs less than a trip to memory.
    """
    graph = Graph(forward.nodes)
    gradients: dict[int, Expr] = {}

    def accumulate(index: int, gradient: Expr | None) -> None:
        dtype = forward.nodes[index].dtype
        if gradient is not None and dtype.is_floating_point:
            gradient = gradient.cast(register_dtype(dtype))
            gradients[index] = gradients[index] + gradient if index in gradients else gradient

    first_free = max(forward.slots) + 1
    for output in incoming:
        index, dtype = forward.outputs[output]
        accumulate(index, graph.add(Node("tensor", dtype, value=first_free + output)))

    results: dict[int, tuple[Expr, torch.dtype]] = {}
    for index, node in reversed(list(enumerate(forward.nodes))):
        if index not in gradients:
            continue
        if node.op == "tensor" and (position := forward.slots.index(int(node.value))) in wanted:
            results[position] = gradients[index], node.dtype
        elif node.op in PRIMITIVES and (backward := PRIMITIVES[node.op].backward):
            parts = backward(gradients[index], Expr(graph, index), *(Expr(graph, each) for each in node.operands))
            for operand, part in zip(node.operands, parts, strict=True):
                accumulate(operand, part)
    if not results:
        return None

    yields = tuple(sorted(results))
    program = Program.of([results[position] for position in yields], [first_free + output for output in incoming])
    return Backward(program, tuple(forward.slots.index(slot) for slot in program.slots if slot < first_free), yields)
