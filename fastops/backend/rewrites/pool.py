"""Max pooling, whose backward needs a byte for each result."""

from typing import Any

from torch import Tensor

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.epilogues import any_layout, channels_last
from fastops.backend.values import is_float

OPS, KERNELS = ("max_pool2d",), ("pool",)


def max_pool(x: Tensor, *settings: Any) -> Tensor:
    return F.max_pool2d(channels_last(x), *settings)


def rewrite(graph: Graph, node: Any) -> Any:
    x = any_layout(graph, node.args[0])
    if not is_float(x):
        return None
    if graph.inductor and not callable(graph.op(x)):
        raise gains.NoGain("Inductor fuses it with what comes before")
    return graph.call(max_pool, x, *node.args[1:])
