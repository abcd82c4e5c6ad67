"""What a layer can take in from the calls around it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching.gains import would_fuse
from fastops.backend.matching.views import past_reshapes
from fastops.backend.values import can_hold, dtype, is_float, same, shape
from fastops.ops.core.copy import can_merge
from fastops.ops.core.dtypes import accumulator


def as_rows(x: Tensor) -> Tensor:
    """If it needs a copy, that is PyTorch's: Inductor can fuse it, and backward need not make it again."""
    return x if x.stride(-1) == 1 and can_merge(x, 0, x.dim() - 1) else x.contiguous()


def channels_last(x: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.contiguous(memory_format=formats[x.dim()]) if x.dim() in formats else x


def any_layout(graph: Graph, node: Any) -> Any:
    """For a layer that chooses the layout of its input itself."""
    return node.args[0] if graph.match(node, "contiguous") else node


def addend(graph: Graph, node: Node) -> tuple[Any, Any]:
    """The sum that is this node's only use, and its other operand, if that has the same shape."""
    total = graph.user(node, "add")
    others = [arg for arg in total.args if arg is not node] if total else []
    return (
        (total, others[0]) if others and is_float(others[0]) and same(shape(others[0]), shape(node)) else (None, None)
    )


def residual_after(graph: Graph, product: Node) -> tuple[Any, Any]:
    """For a linear layer: the last node that its epilogue computes, and the residual if it adds one."""
    total, residual = addend(graph, past_reshapes(graph, product))
    if total is None or dtype(residual) not in (dtype(product), accumulator(dtype(product))):
        return product, None
    # Inductor would add it on the way, and would also cast its gradient on the way back.
    if would_fuse(graph, total) or (graph.inductor and dtype(residual) != dtype(product)):
        return product, None
    return total, residual


def activation_after(graph: Graph, node: Node) -> tuple[Any, str | None]:
    last = graph.user(node, "activation")
    return (last, last.args[1]) if last else (node, None)


def narrowed(graph: Graph, node: Node) -> Node:
    """The cast that is its only use, if that rounds it; otherwise the node."""
    cast = graph.user(node, "cast")
    return cast if cast and can_hold(dtype(node), dtype(cast)) and dtype(node) != torch.float64 else node
