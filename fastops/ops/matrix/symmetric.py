"""Products that are known to be symmetric, such as X Xᵀ, for half the work. They have no gradient."""

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import widen
from fastops.ops.core.registry import kernel

# The side of a result is a multiple of this, which keeps its rows aligned.
ALIGNMENT = 8


@kernel("symmetric", "(Tensor a, Tensor b, Tensor? c, float alpha, float beta, float gamma) -> Tensor")
def symmetric_gemm(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, gamma: float) -> Tensor:
    """alpha a b + beta c + gamma I, for float16 [..., n, k] and [..., k, n].

    The kernels compute the tiles on and below the diagonal, and take the rest to be their mirror image.
    """
    result = alpha * (widen(a) @ widen(b)) + gamma * torch.eye(a.shape[-2], device=a.device, dtype=torch.float32)
    return result if c is None else result + beta * widen(c)


symmetric_gemm.outputs(lambda a, b, *_: a.new_empty((*a.shape[:-1], b.shape[-1])))
symmetric_gemm.cost = Cost(flops=lambda a, b, *_: a.numel() * (b.shape[-1] + 1))
