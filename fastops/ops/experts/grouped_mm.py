"""torch's grouped matrix product."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_dense, check_dtype, check_floats, complaint, shape_error
from fastops.ops.core.copy import contiguous, to_dtype
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor, accumulator
from fastops.ops.core.memo import by_signature
from fastops.ops.core.registry import composite
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.experts.groups import group_sums, grouped_gemm, grouped_wgrad, padded_empty
from fastops.ops.matrix.matmul import matmul_op
from fastops.ops.rows.reduce import sum_to

_OP = "grouped_mm"


def _is_column_major(x: Tensor) -> bool:
    return x.stride(-1) != 1 and x.stride(-2) == 1


@composite("(Tensor a, Tensor b, Tensor ends, Tensor? bias, ScalarType dtype) -> Tensor")
def grouped_mm_op(a: Tensor, b: Tensor, ends: Tensor, bias: MaybeTensor, dtype: torch.dtype) -> Tensor:
    """The groups are of a's rows if b has a matrix for each, and otherwise of the inner dimension."""
    if b.dim() == 3:
        return grouped_gemm(a, b, ends, None, bias, dtype, True, allows_tf32())
    return grouped_wgrad(a.mT, b, ends, None, False, dtype, allows_tf32())


@grouped_mm_op.outputs
def _(a: Tensor, b: Tensor, ends: Tensor, bias: MaybeTensor, dtype: torch.dtype) -> Tensor:
    return padded_empty(a, (*ends.shape[: 3 - b.dim()], a.shape[0], b.shape[-1]), dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ends, bias, _ = inputs
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, ends)
    ctx.dtype, ctx.by_rows, ctx.b_is_column_major = a.dtype, b.dim() == 3, _is_column_major(b)
    ctx.bias_shape = bias.shape if ctx.needs_input_grad[3] else None


@grouped_mm_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
    (a, b, ends), grad = ctx.saved_tensors, to_dtype(grad, ctx.dtype)
    grad_a = grad_b = grad_bias = None

    def product(left: Tensor, right: Tensor) -> Tensor:
        return grouped_mm_op(left, right, ends, None, ctx.dtype)

    if b is not None:
        grad_a = product(grad, b.mT) if ctx.by_rows else product(b, grad.mT).mT
    if a is not None:  # A weight's gradient lies as the weight does, or autograd would copy it.
        grad_b = product(grad.mT, a).mT if ctx.by_rows and ctx.b_is_column_major else product(a.mT, grad)
    if ctx.bias_shape is not None:
        is_shared = len(ctx.bias_shape) == 1
        sums = group_sums(grad, ends, None, None, None, accumulator(ctx.dtype) if is_shared else ctx.dtype)
        grad_bias = sum_to(sums, ctx.bias_shape, ctx.dtype) if is_shared else sums
    return grad_a, grad_b, None, grad_bias


def _check_offsets(a: Tensor, b: Tensor, offs: MaybeTensor) -> None:
    if a.dim() == b.dim() == 3:
        if offs is not None:
            raise ValueError(complaint(_OP, "offs", "a tensor", "None, since both operands have three dimensions"))
        if a.shape[0] != b.shape[0]:
            raise shape_error(_OP, "mat_b", b, f"{a.shape[0]} matrices, like mat_a")
        return
    offs = check_dense(_OP, "offs", offs, a.device)
    if offs.dtype != torch.int32:
        raise TypeError(complaint(_OP, "the dtype of offs", offs.dtype, "int32"))
    if offs.dim() != 1 or any([x.dim() == 3 and x.shape[0] != offs.shape[0] for x in (a, b)]):
        raise shape_error(_OP, "offs", offs, "one dimension, with an end for each group")


@by_signature
def _check(a: Tensor, b: Tensor, offs: MaybeTensor, bias: MaybeTensor, out_dtype: MaybeDType) -> None:
    check_floats(_OP, 2, mat_a=a, mat_b=b, bias=bias)
    for name, operand in (("mat_a", a), ("mat_b", b)):
        if operand.dim() not in (2, 3):
            raise shape_error(_OP, name, operand, "two or three dimensions")
    check_dtype(_OP, "mat_b", b.dtype, a.dtype)
    if b.shape[-2] != a.shape[-1]:
        raise shape_error(_OP, "mat_b", b, f"an inner size of {a.shape[-1]}, like that of mat_a")
    _check_offsets(a, b, offs)
    if out_dtype not in (None, a.dtype, accumulator(a.dtype)):
        raise TypeError(complaint(_OP, "out_dtype", out_dtype, "the operands' dtype, or float32 for a half type"))
    if bias is None:
        return
    if (a.dim(), b.dim()) != (2, 3):
        raise ValueError(complaint(_OP, "bias", "a tensor", "None, unless mat_a has two dimensions and mat_b three"))
    check_dtype(_OP, "bias", bias.dtype, a.dtype)
    if bias.shape != b.shape[2:] and bias.shape != (b.shape[0], b.shape[2]):
        raise shape_error(_OP, "bias", bias, f"{(b.shape[2],)} or {(b.shape[0], b.shape[2])}")


def grouped_mm(
    mat_a: Tensor, mat_b: Tensor, *, offs: MaybeTensor = None, bias: MaybeTensor = None, out_dtype: MaybeDType = None
) -> Tensor:
    """As torch's: a product for each group, where `offs` holds the groups' ends along the operands that are matrices.

    The kernels read `offs` on the device. What lies after its last end gives zeros, and gets a gradient of zeros.
    Unlike torch's, it takes any float dtype, strides and sizes, and a `bias` of [n] or [groups, n] for groups of rows.
    Like torch's, it ignores autocast.
    """
    _check(mat_a, mat_b, offs, bias, out_dtype)
    dtype = out_dtype or mat_a.dtype
    if offs is None:
        return matmul_op(mat_a, mat_b, dtype)
    if mat_a.dim() == 3:
        return contiguous(grouped_mm_op(mat_b.mT, mat_a.mT, offs, None, dtype).mT)
    return grouped_mm_op(mat_a, mat_b, offs, bias, dtype)
