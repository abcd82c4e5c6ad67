"""What a chain of views selects, in terms of strides, whichever calls make up the chain."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fastops.backend.graph import Graph
from fastops.backend.values import holds, same, shape, value


class View(NamedTuple):
    root: Node
    whole: Tensor  # a contiguous fake tensor that stands for the root
    part: Tensor  # the view of it

    def has_layout(self, strides: tuple[Any, ...], offset: Any) -> bool:
        pairs = zip(self.part.shape, self.part.stride(), strides, strict=True)
        is_alike = all(holds(size == 1) or holds(ours == theirs) for size, ours, theirs in pairs)
        return is_alike and holds(self.part.storage_offset() == offset)

    def selects(self, key: Any) -> bool:
        """Whether it is `root[key]`."""
        other = self.whole[key]
        return same(self.part.shape, other.shape) and self.has_layout(other.stride(), other.storage_offset())

    def first_column(self) -> int | None:
        """If it is some adjacent columns of all the root's rows, in their order."""
        sizes, width, start = self.part.shape, self.whole.shape[-1], self.part.storage_offset()
        strides = [1, width][: len(sizes)]
        for size in sizes[-2:0:-1]:
            strides.append(strides[-1] * size)
        has_all_rows = holds(self.part.numel() * width == self.whole.numel() * sizes[-1])
        is_inside = holds(start + sizes[-1] <= width)
        return int(start) if has_all_rows and is_inside and self.has_layout(tuple(strides[::-1]), start) else None


def view_of(graph: Graph, node: Node, floor: torch.dtype | None = None, stop: Node | None = None) -> View:
    """Goes back as far as it can, or to `stop`; and through the casts that round no more than one to `floor`."""
    steps = []
    while node is not stop and graph.op(node) and (graph.is_view(node) or (floor and graph.is_cast(node, floor))):
        steps.append(node)
        node = node.all_input_nodes[0]
    whole = part = _stand_in(graph, node)
    for step in reversed(steps):
        if graph.op(step) not in ("cast", "contiguous"):
            part = graph.evaluate(step.target, (part, *map_arg(step.args[1:], value)))
            if graph.op(step) == "reshape" and part.untyped_storage() is not whole.untyped_storage():
                node, whole = step, _stand_in(graph, step)
                part = whole
    return View(node, whole, part)


def _stand_in(graph: Graph, node: Node) -> Tensor:
    return graph.evaluate("new_empty", (value(node), shape(node)))


def consumers(graph: Graph, node: Node, floor: torch.dtype | None = None) -> set[Node]:
    """The calls that use it or a view of it; or a cast, as in `view_of`."""
    found = set()
    for user in node.users:
        is_passed_on = graph.op(user) and (graph.is_view(user) or (floor and graph.is_cast(user, floor)))
        found |= consumers(graph, user, floor) if is_passed_on else {user}
    return found


def past_reshapes(graph: Graph, node: Node, kept: int = 1) -> Node:
    """Forward, through the reshapes that are its only use and that keep its last `kept` sizes."""
    while (user := graph.user(node, "reshape")) and same(shape(user)[-kept:], shape(node)[-kept:]):
        node = user
    return node
