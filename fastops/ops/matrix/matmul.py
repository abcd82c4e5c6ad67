"""Matrix products with torch.matmul's semantics."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import broadcast_shape, check_dtype, check_floats, shape_error
from fastops.ops.core.copy import can_merge, contiguous, to_dtype
from fastops.ops.core.dtypes import accumulator, matmul_dtype
from fastops.ops.core.memo import by_signature
from fastops.ops.core.registry import composite
from fastops.ops.core.torch_internals import allows_tf32, reshaped_result
from fastops.ops.matrix.gemm import gemm
from fastops.ops.matrix.linear import linear
from fastops.ops.rows.reduce import sum_to


def _with_two_batch_dims(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel walks two batch strides. Only operands that need more are copied."""
    rank = a.dim() - 2
    for split in range(1, rank):
        if all(can_merge(x, 0, split) and can_merge(x, split, rank) for x in (a, b)):
            break
    else:
        a, b = (x if can_merge(x, 0, split) and can_merge(x, split, rank) else contiguous(x) for x in (a, b))
    batch = (math.prod(a.shape[:split]), math.prod(a.shape[split:rank]))
    return a.reshape(*batch, *a.shape[-2:]), b.reshape(*batch, *b.shape[-2:])


@composite("(Tensor a, Tensor b, ScalarType dtype) -> Tensor")
def matmul_op(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    batch: Sequence[int] = a.shape[:-2]
    if len(batch) + 2 != b.dim() or batch != b.shape[:-2]:
        batch = broadcast_shape("matmul", "the batch of b", b.shape[:-2], batch)
        a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    if len(batch) <= 2:
        return gemm(a, b, dtype, allows_tf32())
    product = gemm(*_with_two_batch_dims(a, b), dtype, allows_tf32())
    return reshaped_result(product, (*batch, *product.shape[-2:]))


@matmul_op.outputs
def _(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _ = inputs
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
    ctx.shapes, ctx.dtype = (a.shape, b.shape), a.dtype


@matmul_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    grad = to_dtype(grad, ctx.dtype)

    def gradient(left: Tensor, right: Tensor, shape: torch.Size) -> Tensor:
        is_broadcast = math.prod(shape[:-2]) != math.prod(grad.shape[:-2])
        return sum_to(matmul_op(left, right, accumulator(ctx.dtype) if is_broadcast else ctx.dtype), shape, ctx.dtype)

    return (
        None if b is None else gradient(grad, b.mT, ctx.shapes[0]),
        None if a is None else gradient(a.mT, grad, ctx.shapes[1]),
    )


def _as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b


@by_signature
def _check(a: Tensor, b: Tensor) -> tuple[torch.dtype, bool]:
    """The dtype of the product, and whether a linear layer serves best: its gradient for `b` is one product, and has
    the dtype and the order of a weight.
    """
    check_floats("matmul", 2, a=a, b=b)
    for name, operand in (("a", a), ("b", b)):
        if operand.dim() == 0:
            raise shape_error("matmul", name, operand, "at least one dimension")
    dtype = matmul_dtype(a)
    check_dtype("matmul", "b", matmul_dtype(b), dtype)
    left, right = _as_matrices(a, b)
    if right.shape[-2] != left.shape[-1]:
        raise shape_error("matmul", "b", b, f"an inner size of {left.shape[-1]}, like that of a")
    broadcast_shape("matmul", "the batch of b", right.shape[:-2], left.shape[:-2])
    is_plain = left.dim() == 2 and right.dtype == dtype and right.is_contiguous()
    return dtype, right.dim() == 2 and not is_plain and can_merge(left, 0, left.dim() - 1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `torch.matmul`: batched, broadcast, matrix-vector or dot. A transposed operand is not copied."""
    (dtype, is_linear), (left, right) = _check(a, b), _as_matrices(a, b)
    product = linear(left, right.t()) if is_linear else matmul_op(to_dtype(left, dtype), to_dtype(right, dtype), dtype)
    if a.dim() == 1:
        product = product.squeeze(-2)
    return product.squeeze(-1) if b.dim() == 1 else product
