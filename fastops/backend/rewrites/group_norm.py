"""`activation(group_norm(x))`, in the dtype of the convolution that follows."""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.epilogues import activation_after, any_layout, channels_last, narrowed
from fastops.backend.values import NoGain, dtype, fixed, shape

OPS, KERNELS = ("group_norm",), ("batch_norm",)


def group_norm(
    x: Tensor, groups: int, weight: Any, bias: Any, eps: float, activation: str | None, to: torch.dtype
) -> Tensor:
    return F.group_norm(channels_last(x), groups, weight, bias, eps, activation=activation, out_dtype=to)


def rewrite(graph: Graph, node: Any) -> Any:
    x, groups, weight, bias, eps = node.args
    activated, activation = activation_after(graph, node)
    last = narrowed(graph, activated)
    gains.check_dtype(node)
    gains.check_unfused(graph, last)
    if dtype(last) not in (dtype(x), dtype(node)):
        last = activated
    if graph.inductor and len(shape(x)) not in (4, 5):
        raise NoGain("Inductor reads it in any layout, and our kernel is tuned for channels-last images")
    return {
        last: graph.call(group_norm, any_layout(graph, x), groups, weight, bias, fixed(eps), activation, dtype(last))
    }
