"""`activation(linear(x))` or `linear(x) + residual`, or the linear layer alone."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.epilogues import activation_after, as_rows, residual_after
from fastops.backend.matching.views import past_reshapes
from fastops.backend.values import NoGain, shape

OPS, KERNELS = ("linear",), ("gemm", "elementwise")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> Tensor:
    return F.linear(as_rows(x), weight, bias, activation=activation, residual=residual)


def rewrite(graph: Graph, node: Node) -> Any:
    gains.check_product(node)
    if not graph.is_layer(node):
        raise NoGain("its weight is no matrix, or its bias is no row")
    last, activation = activation_after(graph, past_reshapes(graph, node))
    residual = None
    if activation is None or gains.would_fuse(graph, last) or not gains.has_whole_vectors(node):
        activation, (last, residual) = None, residual_after(graph, node)
    y = graph.call(linear, *node.args, activation, residual and graph.reshaped(residual, shape(node)))
    return {last: graph.reshaped(y, shape(last))}
