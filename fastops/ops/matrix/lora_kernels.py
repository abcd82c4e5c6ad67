"""The adapters of one product, as one pair of padded matrices, and their gradients out of that pair's.

Adapter i has its A in the rows from `first_ranks[i]` on. Its B, times its scale, is in those columns, and in the rows
from `first_rows[i]` on. The rest is zero.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.registry import kernel

_ADAPTERS = "Tensor[] a, Tensor[] b, float[] scales, SymInt[] first_rows, SymInt[] first_ranks"


@kernel("lora", f"({_ADAPTERS}, SymInt rows, SymInt rank, ScalarType dtype) -> (Tensor a, Tensor b)")
def lora_pack(a: list[Tensor], b: list[Tensor], *rest: Any) -> tuple[Any, Any]:
    scales, first_rows, first_ranks, rows, rank, _ = rest
    packed_a: Any = 0
    packed_b: Any = 0
    for of_a, of_b, scale, row, first in zip(a, b, scales, first_rows, first_ranks, strict=True):
        ranks = (first, rank - first - len(of_a))
        packed_a = packed_a + pad(widen(of_a), (0, 0, *ranks))
        packed_b = packed_b + pad(scale * widen(of_b), (*ranks, row, rows - row - len(of_b)))
    return packed_a, packed_b


@lora_pack.outputs
def _(a: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    rows, rank, dtype = rest[-3:]
    return a[0].new_empty((rank, a[0].shape[1]), dtype=dtype), a[0].new_empty((rows, rank), dtype=dtype)


@kernel("lora", f"({_ADAPTERS}, Tensor? grad_a, Tensor? grad_b) -> Tensor[]")
def lora_unpack(a: list[Tensor], b: list[Tensor], *rest: Any) -> list[Tensor]:
    """Those of each A and then of each B, where the packed one's is given. `a` and `b` give shapes and dtypes."""
    scales, first_rows, first_ranks, grad_a, grad_b = rest
    grads_a, grads_b = [], []
    for of_b, scale, row, first in zip(b, scales, first_rows, first_ranks, strict=True):
        ranks = slice(first, first + of_b.shape[1])
        grads_a += [] if grad_a is None else [grad_a[ranks]]
        grads_b += [] if grad_b is None else [scale * widen(grad_b[row : row + len(of_b), ranks])]
    return grads_a + grads_b


@lora_unpack.outputs
def _(a: list[Tensor], b: list[Tensor], *rest: MaybeTensor) -> list[Tensor]:
    wanted = (a if rest[-2] is not None else []) + (b if rest[-1] is not None else [])
    return [torch.empty_like(each, memory_format=torch.contiguous_format) for each in wanted]
