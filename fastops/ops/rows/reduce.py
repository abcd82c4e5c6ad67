"""Sums, means and maxima over any dimensions. The ops take those as a bit mask, and keep the rank."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_dim, check_float_dtype, check_floats, complaint, shape_error
from fastops.ops.core.copy import cast_op, to_dtype
from fastops.ops.core.dtypes import HALF_DTYPES, result_dtype, widen
from fastops.ops.core.layout import empty_like
from fastops.ops.core.memo import by_signature
from fastops.ops.core.registry import composite, kernel

Dims = int | Sequence[int] | None


def _listed(x: Tensor, dims: int) -> list[int]:
    return [dim for dim in range(x.dim()) if dims >> dim & 1]


def _reduced_shape(x: Tensor, dims: int) -> list[int]:
    return [1 if dims >> dim & 1 else size for dim, size in enumerate(x.shape)]


@kernel("reduce", "(Tensor x, int dims, SymInt divisor, ScalarType dtype) -> Tensor")
def sum_op(x: Tensor, dims: int, divisor: int, dtype: torch.dtype) -> Tensor:
    return (widen(x).sum(_listed(x, dims), keepdim=True) if dims else widen(x)) / divisor


@kernel("reduce", "(Tensor x, int dims) -> Tensor")
def amax_op(x: Tensor, dims: int) -> Tensor:
    return x.amax(_listed(x, dims), keepdim=True) if dims else x


@kernel("reduce", "(Tensor grad, Tensor x, Tensor maximum, int dims) -> Tensor")
def amax_backward(grad: Tensor, x: Tensor, maximum: Tensor, dims: int) -> Tensor:
    marks = x == maximum
    return marks * (widen(grad) / marks.sum_to_size(maximum.shape))


sum_op.outputs(lambda x, dims, divisor, dtype: x.new_empty(_reduced_shape(x, dims), dtype=dtype))
amax_op.outputs(lambda x, dims: x.new_empty(_reduced_shape(x, dims)))
amax_backward.outputs(lambda grad, x, *_: empty_like(x))


def _save_for_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, ctx.divisor, _ = inputs
    ctx.shape, ctx.dtype = x.shape, x.dtype


@sum_op.gradient(_save_for_sum)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    each = to_dtype(grad, ctx.dtype) if ctx.divisor == 1 else sum_op(grad, 0, ctx.divisor, ctx.dtype)
    return (each.expand(ctx.shape),)


def _save_for_max(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.dims = inputs
    ctx.save_for_backward(x, output)


@amax_op.gradient(_save_for_max)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (amax_backward(grad, *ctx.saved_tensors, ctx.dims),)


def sum_to(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Undoes a broadcast from `shape`, rounding once."""
    padded = [1] * (x.dim() - len(shape)) + list(shape)
    dims = builtins.sum(1 << dim for dim in range(x.dim()) if padded[dim] != x.shape[dim])
    return (sum_op(x, dims, 1, dtype) if dims else to_dtype(x, dtype)).reshape(shape)


@composite("(Tensor x, SymInt[] shape) -> Tensor")
def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.expand(shape)` as a copy, whose gradient is our sum rather than torch's."""
    return cast_op(x.expand(shape), x.dtype, True)


broadcast.outputs(lambda x, shape: x.new_empty(shape))


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


@broadcast.gradient(_save_shape)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (sum_to(grad, ctx.shape, grad.dtype),)


def _mask(op: str, x: Tensor, dim: Dims) -> int:
    """As in torch, naming no dimension means all of them."""
    mask = 0
    for one in () if dim is None else dim if isinstance(dim, (tuple, list)) else (dim,):
        bit = 1 << check_dim(op, one, x)
        if mask & bit:
            raise ValueError(complaint(op, "dim", dim, "each dimension at most once"))
        mask |= bit
    every = (1 << x.dim()) - 1
    return mask & every or every


def _kept_shape(x: Tensor, dims: int) -> tuple[int, ...]:
    return tuple([size for dim, size in enumerate(x.shape) if not dims >> dim & 1])


@by_signature
def _check_sum(op: str, x: Tensor, dim: Dims, dtype: torch.dtype | None) -> tuple[Any, ...]:
    """The dtype in which `x` is read, the shape without the summed dimensions, and the op's arguments."""
    check_floats(op, input=x)
    dims = _mask(op, x, dim)
    # Autocast treats sum as it treats softmax, and leaves mean alone.
    dtype = dtype or (result_dtype("softmax.int", x) if op == "sum" else x.dtype)
    check_float_dtype(op, "dtype", dtype)
    divisor = 1 if op == "sum" else math.prod([x.shape[dim] for dim in _listed(x, dims)])
    is_widened = x.dtype in HALF_DTYPES and dtype == torch.float32
    return x.dtype if is_widened else dtype, _kept_shape(x, dims), dims, divisor, dtype


def _sum(op: str, x: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    read_as, shape, dims, divisor, dtype = _check_sum(op, x, dim, dtype)
    y = sum_op(to_dtype(x, read_as), dims, divisor, dtype)
    return y if keepdim else y.view(shape)


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.sum`."""
    return _sum("sum", input, dim, keepdim, dtype)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.mean`."""
    return _sum("mean", input, dim, keepdim, dtype)


def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """As `torch.amax`: NaN wins, and equal maxima share the gradient."""
    check_floats("amax", input=input)
    dims = _mask("amax", input, dim)
    if any([input.shape[dim] == 0 for dim in _listed(input, dims)]):
        raise shape_error("amax", "input", input, "no size of 0 among the reduced dimensions")
    y = amax_op(input, dims)
    return y if keepdim else y.view(_kept_shape(input, dims))
