"""Softmax and its logarithm."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_dim, check_float_dtype, check_floats, is_ordinary
from fastops.ops.core.copy import contiguous, to_dtype
from fastops.ops.core.dtypes import HALF_DTYPES, result_dtype, widen
from fastops.ops.core.registry import kernel


@kernel("softmax", "(Tensor x, bool log, ScalarType dtype) -> Tensor")
def softmax_op(x: Tensor, log: bool, dtype: torch.dtype) -> Tensor:
    return widen(x).log_softmax(-1) if log else widen(x).softmax(-1)


@kernel("softmax", "(Tensor grad, Tensor y, bool log, ScalarType dtype) -> Tensor")
def softmax_backward(grad: Tensor, y: Tensor, log: bool, dtype: torch.dtype) -> Tensor:
    grad, y = widen(grad), widen(y)
    return grad - y.exp() * grad.sum(-1, keepdim=True) if log else (grad - (grad * y).sum(-1, keepdim=True)) * y


softmax_op.outputs(lambda x, log, dtype: x.new_empty(x.shape, dtype=dtype))
softmax_backward.outputs(lambda grad, y, log, dtype: y.new_empty(y.shape, dtype=dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.log, _ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(output)


@softmax_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (softmax_backward(grad, *ctx.saved_tensors, ctx.log, ctx.dtype),)


def _softmax(op: str, x: Tensor, dim: int | None, dtype: torch.dtype | None) -> Tensor:
    if dtype is None and is_ordinary(x) and type(dim) is int and x.dim() > 0 and dim in (-1, x.dim() - 1):
        return softmax_op(x, op == "log_softmax", result_dtype(op + ".int", x))
    check_floats(op, input=x)
    dim = check_dim(op, (0 if x.dim() in (0, 1, 3) else 1) if dim is None else dim, x)  # None is torch's legacy choice.
    dtype = dtype or result_dtype(op + ".int", x)
    check_float_dtype(op, "dtype", dtype)
    if not (x.dtype in HALF_DTYPES and dtype == torch.float32):
        x = to_dtype(x, dtype)
    log = op == "log_softmax"
    if x.dim() == 0:
        return softmax_op(x.unsqueeze(0), log, dtype).squeeze(0)
    if dim == x.dim() - 1:
        return softmax_op(x, log, dtype)
    return contiguous(softmax_op(x.movedim(dim, -1), log, dtype).movedim(-1, dim))


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.nn.functional.softmax`."""
    return _softmax("softmax", input, dim, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.nn.functional.log_softmax`."""
    return _softmax("log_softmax", input, dim, dtype)
