"""A table lookup. Inductor fuses one with what follows, so this is for a graph that runs eagerly."""

from typing import Any

from torch import Tensor

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.values import is_float

OPS, KERNELS = ("embedding",), ("embedding",)


def embedding(*arguments: Any) -> Tensor:
    return F.embedding(*arguments)


def rewrite(graph: Graph, node: Any) -> Any:
    return None if graph.inductor or not is_float(node) else graph.call(embedding, *node.args)
