"""Where a rewrite pays. Off CUDA no kernel runs, so only what concerns Inductor's fusions holds there."""

import torch
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching.views import consumers
from fastops.backend.values import NoGain, dtype, holds, value
from fastops.backend.vocabulary import PRODUCTS
from fastops.ops.core.dtypes import HALF_DTYPES
from fastops.ops.core.torch_internals import allows_tf32, allows_tf32_in_convolution

# Besides products, these become our kernels wherever they follow one.
_UNFUSED = (*PRODUCTS, "max_pool2d")


def is_cuda(node: Node) -> bool:
    return value(node).is_cuda


def _fusing(graph: Graph, node: Node) -> list[bool]:
    ops = [graph.ops.get(user) for user in consumers(graph, node)]
    return [graph.inductor and isinstance(op, str) and op not in _UNFUSED for op in ops]


def would_fuse(graph: Graph, node: Node) -> bool:
    """Whether Inductor could compute it, or sum its gradients, inside a kernel that it has to run anyway."""
    return any(_fusing(graph, node))


def would_never_store(graph: Graph, node: Node) -> bool:
    """Whether Inductor could compute it anew for each of its uses."""
    return would_fuse(graph, node) and all(_fusing(graph, node))


def check_unfused(graph: Graph, node: Node) -> None:
    if would_fuse(graph, node):
        raise NoGain("Inductor fuses it with what follows")


def check_dtype(node: Node) -> None:
    if is_cuda(node) and dtype(node) == torch.float64:
        raise NoGain("our float64 kernels are for checking, and not for speed")


def product_pays(node: Node, *, is_convolution: bool = False) -> bool:
    """Whether it runs on tensor cores. In exact float32 and in float64, cuBLAS and cuDNN are faster."""
    has_tf32 = dtype(node) == torch.float32 and (allows_tf32_in_convolution if is_convolution else allows_tf32)()
    return not is_cuda(node) or dtype(node) in HALF_DTYPES or has_tf32


def check_product(node: Node, *, is_convolution: bool = False) -> None:
    if not product_pays(node, is_convolution=is_convolution):
        raise NoGain("PyTorch is faster in float64, and in float32 without TF32")


def has_whole_vectors(node: Node) -> bool:
    """Whether its rows are a multiple of 16 bytes, as the tuned kernels need."""
    return not is_cuda(node) or holds(value(node).shape[-1] * dtype(node).itemsize % 16 == 0)
