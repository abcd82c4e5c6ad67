"""Broadcasting arithmetic."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import broadcast_shape, check_floats, is_ordinary
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import widen
from fastops.ops.core.layout import empty_like
from fastops.ops.core.registry import kernel
from fastops.ops.rows.reduce import sum_to


@kernel("elementwise", "(Tensor a, Tensor b) -> Tensor")
def add_op(a: Tensor, b: Tensor) -> Tensor:
    return widen(a) + widen(b)


@kernel("elementwise", "(Tensor a, Tensor b) -> Tensor")
def mul_op(a: Tensor, b: Tensor) -> Tensor:
    return widen(a) * widen(b)


@mul_op.outputs
@add_op.outputs
def _(a: Tensor, b: Tensor) -> Tensor:
    shape, dtype = torch.broadcast_shapes(a.shape, b.shape), torch.promote_types(a.dtype, b.dtype)
    return empty_like(a, dtype) if shape == a.shape else a.new_empty(shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b = inputs
    ctx.operands = (a.shape, a.dtype), (b.shape, b.dtype)


@add_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    return [
        sum_to(grad, *operand) if needed else None
        for operand, needed in zip(ctx.operands, ctx.needs_input_grad, strict=True)
    ]


@mul_op.gradient(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
def _(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    a, b = ctx.saved_tensors
    return [
        sum_to(mul_op(grad, other), operand.shape, operand.dtype) if needed else None
        for operand, other, needed in zip((a, b), (b, a), ctx.needs_input_grad, strict=True)
    ]


def _promoted(op: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if is_ordinary(a) and is_ordinary(b) and (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device):
        return a, b
    check_floats(op, 2, input=a, other=b)
    broadcast_shape(op, "the shape of other", b.shape, a.shape)
    dtype = torch.promote_types(a.dtype, b.dtype)
    if (a.dim() == 0) != (b.dim() == 0):
        dtype = b.dtype if a.dim() == 0 else a.dtype
    # The kernel itself widens a half operand beside a float32 one.
    if dtype != torch.float32 or dtype not in (a.dtype, b.dtype) or torch.float64 in (a.dtype, b.dtype):
        return to_dtype(a, dtype), to_dtype(b, dtype)
    return a, b


def add(input: Tensor, other: Tensor) -> Tensor:
    """`input + other`, with torch's broadcasting and type promotion."""
    return add_op(*_promoted("add", input, other))


def mul(input: Tensor, other: Tensor) -> Tensor:
    """`input * other`, with torch's broadcasting and type promotion."""
    return mul_op(*_promoted("mul", input, other))
