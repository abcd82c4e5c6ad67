"""The GEMM family's kernels, one for each epilogue. They have no gradients: matmul, linear and mlp do.

Operands are [..., m, k] and [..., k, n], with any strides and up to two equal batch dimensions.
"""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.activation import ACTIVATIONS
from fastops.ops.copy import copy_into
from fastops.ops.dtypes import widen
from fastops.ops.layout import empty_if
from fastops.ops.registry import kernel


def allows_tf32(a: Tensor) -> bool:
    return a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def padded_rows(like: Tensor, rows: int, cols: int) -> Tensor:
    """An empty matrix, with its columns rounded up so that tensor cores can address every row."""
    return like.new_empty((rows, (cols + 63) // 64 * 64))


def addressable(matrix: Tensor) -> Tensor:
    """For the operand of several products, each of which would otherwise pad a copy of its own."""
    rows, cols = matrix.shape
    if not matrix.is_cuda or matrix.element_size() != 2 or cols % 8 == 0 or torch.compiler.is_compiling():
        return matrix
    padded = padded_rows(matrix, rows, cols)[:, :cols]
    copy_into(padded, matrix)
    return padded


def _affine(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = widen(a) @ widen(b)
    return product if bias is None else product + bias


def _result(a: Tensor, b: Tensor, wanted: bool = True, dtype: torch.dtype | None = None) -> Tensor:
    return empty_if(wanted, a, (*a.shape[:-1], b.shape[-1]), dtype)


@kernel("gemm", "(Tensor a, Tensor b, Tensor? bias, Tensor? residual, ScalarType dtype, bool tf32) -> Tensor")
def gemm(a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, *_: Any) -> Tensor:
    z = _affine(a, b, bias)
    return z if residual is None else z + residual.reshape(z.shape)


@kernel("gemm", "(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, bool accumulate, bool tf32) -> ()")
def gemm_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, accumulate: bool, tf32: bool) -> None:
    out.copy_(_affine(a, b, bias) + (out if accumulate else 0))


@kernel(
    "gemm", "(Tensor a, Tensor b, ScalarType dtype, ScalarType sums_dtype, bool tf32) -> (Tensor, Tensor)"
)
def gemm_and_row_sums(a: Tensor, b: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _affine(a, b), widen(a).sum(1)


@kernel(
    "gemm",
    "(Tensor a, Tensor b, Tensor? bias, str activation, bool keep, bool tf32) -> (Tensor y, Tensor slope)",
)
def gemm_activate(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str, *_: Any
) -> tuple[Tensor, Tensor]:
    return ACTIVATIONS[activation](_affine(a, b, bias))


@kernel(
    "gemm",
    "(Tensor a, Tensor b_gate, Tensor b_up, str activation, bool keep, bool tf32)"
    " -> (Tensor y, Tensor gate_slope, Tensor up_slope)",
)
def gemm_gate(a: Tensor, b_gate: Tensor, b_up: Tensor, activation: str, *_: Any) -> tuple[Tensor, ...]:
    (value, slope), up = ACTIVATIONS[activation](_affine(a, b_gate)), _affine(a, b_up)
    return value * up, slope * up, value


@kernel("gemm", "(Tensor a, Tensor b, Tensor slope, Tensor? second_slope, bool tf32) -> (Tensor, Tensor)")
def gemm_chain(
    a: Tensor, b: Tensor, slope: Tensor, second_slope: Tensor | None, tf32: bool
) -> tuple[Tensor, Tensor | None]:
    z = _affine(a, b)
    return z * slope, None if second_slope is None else z * second_slope


gemm.outputs(lambda a, b, bias, residual, dtype, tf32: _result(a, b, dtype=dtype))
gemm_and_row_sums.outputs(
    lambda a, b, dtype, sums_dtype, tf32: (
        _result(a, b, dtype=dtype),
        a.new_empty(a.shape[0], dtype=sums_dtype),
    )
)
gemm_activate.outputs(lambda a, b, bias, activation, keep, tf32: (_result(a, b), _result(a, b, keep)))
gemm_gate.outputs(
    lambda a, b, b_up, activation, keep, tf32: (_result(a, b), _result(a, b, keep), _result(a, b, keep))
)
gemm_chain.outputs(lambda a, b, slope, second, tf32: (_result(a, b), _result(a, b, second is not None)))
