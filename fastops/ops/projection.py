"""What linear, the MLPs and the fused loss share about one weight matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastops.ops.checks import check_dtype, check_shape, shape_error
from fastops.ops.copy import convert, to_dtype
from fastops.ops.dtypes import accumulator, matmul_dtype
from fastops.ops.gemm import allows_tf32, gemm, gemm_and_row_sums
from fastops.ops.reduce import sum_to


class Wanted(NamedTuple):
    """The dtypes of the gradients that a layer's parameters need; None for no gradient."""

    weight: torch.dtype | None
    bias: torch.dtype | None = None


def check_layer(
    op: str, names: tuple[str, str], weight: Tensor, bias: Tensor | None, width: int, dtype: torch.dtype
) -> None:
    """Checks a layer that takes `width` features in `dtype`."""
    if not isinstance(weight, Tensor):
        raise TypeError(f"fastops.{op}: {names[0]} is None; expected a tensor")
    if weight.dim() != 2 or weight.shape[1] != width:
        raise shape_error(op, names[0], weight, f"[out_features, {width}]")
    check_dtype(op, names[0], matmul_dtype(weight), dtype)
    if bias is not None:
        check_shape(op, names[1], bias, weight.shape[:1])
        check_dtype(op, names[1], matmul_dtype(bias), dtype)


def rounded_copy(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Under autocast, the copy that is multiplied.

    It travels beside the weight, outside autograd, so that the weight's gradient leaves the GEMM in the
    weight's own dtype, unrounded and with no cast.
    """
    return None if weight.dtype == dtype else convert(weight.detach(), dtype, False)


def operand(weight: Tensor, rounded: Tensor | None) -> Tensor:
    return weight if rounded is None else rounded


def keeps_slopes() -> bool:
    """An exported program may be trained, whatever mode it was traced in."""
    return torch.is_grad_enabled() or torch.compiler.is_exporting()


def dtype_if(needed: bool, tensor: Tensor | None) -> torch.dtype | None:
    return tensor.dtype if needed and tensor is not None else None


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return gemm(a, b, bias, residual, dtype or a.dtype, allows_tf32(a))


def unflatten_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Restores the leading dimensions of `like`. A true view could not be modified in place after a Function."""
    return (
        rows
        if like.dim() == 2
        else torch.ops.aten._unsafe_view.default(rows, (*like.shape[:-1], rows.shape[1]))
    )


def parameter_gradients(
    grad: Tensor, x: Tensor | None, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    """For y = x @ weight.T + bias, from [rows, features] matrices. `x` is needed only for the weight."""
    grad_weight = grad_bias = None
    if wanted.weight is not None:
        assert x is not None
        dtype = wanted.weight if wanted.weight == grad.dtype else accumulator(grad.dtype)
        if wanted.bias is not None and x.shape[1] > 0:
            grad_weight, grad_bias = gemm_and_row_sums(grad.t(), x, dtype, wanted.bias, allows_tf32(x))
        else:
            grad_weight = product(grad.t(), x, dtype=dtype)
        grad_weight = to_dtype(grad_weight, wanted.weight)
    if wanted.bias is not None and grad_bias is None:
        grad_bias = sum_to(grad, grad.shape[1:], wanted.bias)
    return grad_weight, grad_bias
