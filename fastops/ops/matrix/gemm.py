"""Bare products, without gradients. Operands are [..., m, k] and [..., k, n], with up to two batch dimensions."""

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import widen
from fastops.ops.core.registry import kernel


@kernel("gemm", "(Tensor a, Tensor b, ScalarType dtype, bool tf32) -> Tensor")
def gemm(a: Tensor, b: Tensor, dtype: torch.dtype, tf32: bool) -> Tensor:
    return widen(a) @ widen(b)


gemm.outputs(lambda a, b, dtype, tf32: a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype))
gemm.cost = Cost(flops=lambda a, b, *_: 2 * a.numel() * b.shape[-1])


@kernel("gemm", "(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, bool accumulate, bool tf32) -> ()")
def gemm_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, accumulate: bool, tf32: bool) -> None:
    out.copy_(widen(a) @ widen(b) + (0 if bias is None else bias) + (out if accumulate else 0))


gemm_into.cost = Cost(
    flops=lambda out, a, b, *_: 2 * a.numel() * b.shape[-1],
    argument_bytes=lambda out, a, b, bias, accumulate, tf32: bytes_of(out, a, b, bias, out if accumulate else None),
    operand=1,
)
