"""A convolution. Its result is channels-last, so a run of them pays for one change of layout at each end."""

from typing import Any

from torch import Tensor

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.epilogues import any_layout, channels_last

OPS, KERNELS = ("conv", "conv_transpose"), ("conv",)


def conv(x: Tensor, is_transposed: bool, weight: Tensor, *rest: Any) -> Tensor:
    functions: Any = (F.conv_transpose1d, F.conv_transpose2d) if is_transposed else (F.conv1d, F.conv2d, F.conv3d)
    return functions[weight.dim() - 3](channels_last(x) if x.dim() == weight.dim() else x, weight, *rest)


def rewrite(graph: Graph, node: Any) -> Any:
    gains.check_product(node, is_convolution=True)
    return graph.call(conv, any_layout(graph, node.args[0]), graph.op(node) == "conv_transpose", *node.args[1:])
