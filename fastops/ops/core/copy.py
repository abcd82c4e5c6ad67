"""Copies across dtypes and strides, and the reshapes that may need one."""

import math
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_float_dtype, check_floats
from fastops.ops.core.layout import empty_like
from fastops.ops.core.registry import kernel


@kernel("copy", "(Tensor(a!) out, Tensor source) -> ()")
def copy_into(out: Tensor, source: Tensor) -> None:
    out.copy_(source)


@kernel("copy", "(Tensor x, ScalarType dtype, bool contiguous) -> Tensor")
def cast_op(x: Tensor, dtype: torch.dtype, contiguous: bool) -> Tensor:
    return x


@cast_op.outputs
def _(x: Tensor, dtype: torch.dtype, contiguous: bool) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype) if contiguous else empty_like(x, dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


@cast_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (to_dtype(grad, ctx.dtype),)


def to_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else cast_op(x, dtype, False)


@kernel("copy", "(Tensor[] tensors, ScalarType dtype) -> Tensor[]")
def cast_each(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Contiguous copies, in one launch."""
    return tensors


@kernel("copy", "(Tensor[] parts, ScalarType dtype) -> Tensor")
def cat(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Along their first dimension."""
    return torch.cat(parts)


cast_each.outputs(lambda tensors, dtype: [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors])
cat.outputs(
    lambda parts, dtype: parts[0].new_empty((sum([part.shape[0] for part in parts]), *parts[0].shape[1:]), dtype=dtype)
)


def contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else cast_op(x, x.dtype, True)


def can_merge(x: Tensor, start: int, stop: int) -> bool:
    """Whether one stride can walk dimensions [start, stop)."""
    if x.is_contiguous():
        return True
    dims = [dim for dim in range(start, stop) if x.shape[dim] != 1]
    return all([x.stride(dims[i - 1]) == x.stride(dims[i]) * x.shape[dims[i]] for i in range(1, len(dims))])


def merge_dims(x: Tensor, start: int, stop: int) -> Tensor:
    """Dimensions [start, stop) as one. Where no view can do that, the copy is ours rather than torch's."""
    if stop - start == 1:
        return x
    shape = (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])
    return (x if can_merge(x, start, stop) else contiguous(x)).reshape(shape)


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else merge_dims(x, 0, x.dim() - 1)


def cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    """`input.to(dtype)` between floating-point dtypes."""
    check_floats("cast", input=input)
    check_float_dtype("cast", "dtype", dtype)
    return to_dtype(input, dtype)
