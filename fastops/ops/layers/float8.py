"""A linear layer's three products in FP8. docs/float8.md explains the recipes.

The tensor cores take FP8 only with k contiguous, so each of the input, the weight and the gradient is needed in two
layouts. Scales come from the tensors themselves, never from earlier steps, so a layer has no state.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.checks import complaint
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor
from fastops.ops.core.torch_internals import is_transformed
from fastops.ops.elementwise.arithmetic import mul_op
from fastops.ops.matrix.float8_kernels import (
    float8_linear,
    float8_linear_accumulate,
    float8_linear_derivatives,
    float8_quantize,
)

# A gradient's sums are promoted after so many terms, which leaves less error than rounding to bfloat16 does.
INTERVAL = 512
# A dgrad up to this long is as exact as forward without that, which leaves it the tile that hides its epilogue.
_LONGEST_UNPROMOTED = 4096


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor


class Saved(NamedTuple):
    is_rowwise: bool
    input: Operand | None  # transposed, for wgrad
    matrix: Operand | None  # transposed, for dgrad, unless backward casts the weight again
    scale: MaybeTensor  # the weight's, for that


class Operands(NamedTuple):
    """Of a forward product."""

    input: Operand
    matrix: Operand
    dtype: torch.dtype  # the input's, before it was cast
    saved: Saved


def refuse_higher_derivatives(is_differentiated: bool) -> None:
    if is_differentiated or is_transformed():
        raise RuntimeError("fastops: a layer in FP8 has only a first derivative, by backward(); switch float8 off")


def quantize(
    x: Tensor, is_rowwise: bool, scale: MaybeTensor, straight: bool, transposed: bool, sum_dtype: MaybeDType = None
) -> tuple[Any, Any, MaybeTensor]:
    """The layouts that are asked for, and the sum of the rows."""
    if not (straight or transposed or sum_dtype):
        return None, None, None
    if x.dtype == torch.float64:
        raise TypeError(complaint("linear", "a dtype under float8", x.dtype, "float16, bfloat16 or float32"))
    scale = None if is_rowwise else scale
    values, scales, *columns, sums = float8_quantize(x, scale, is_rowwise, straight, transposed, sum_dtype)
    return Operand(values, scales) if straight else None, Operand(*columns) if transposed else None, sums


def _quantize_weight(matrix: Tensor, is_rowwise: bool, scale: MaybeTensor, straight: bool, transposed: bool) -> Any:
    if matrix.stride(1) == 1:
        return quantize(matrix, is_rowwise, scale, straight, transposed)[:2]
    return quantize(matrix.t(), is_rowwise, scale, transposed, straight)[1::-1]  # as GPT-2 stores it


def forward(
    x: Tensor, scale: MaybeTensor, matrices: list[Tensor], recipe: str, has_dgrad: bool, has_wgrads: list[bool]
) -> list[Operands]:
    """For layers that share `x`. `scale` is its tensorwise one, if the kernel that made it has found that."""
    refuse_higher_derivatives(torch.is_grad_enabled() and any([each.requires_grad for each in (x, *matrices)]))
    is_rowwise, products = recipe == "rowwise", []
    rows, columns, _ = quantize(x, is_rowwise, scale, True, any(has_wgrads))
    for matrix, has_wgrad in zip(matrices, has_wgrads, strict=True):
        # A second copy is kept only where it replaces autocast's, which is twice as large.
        weight, kept = _quantize_weight(matrix, is_rowwise, None, True, has_dgrad and matrix.dtype is not x.dtype)
        known = weight.scales if has_dgrad and kept is None and not is_rowwise else None
        products.append(Operands(rows, weight, x.dtype, Saved(is_rowwise, columns if has_wgrad else None, kept, known)))
    return products


def second_pair(pair: tuple[Tensor, ...]) -> list[MaybeTensor]:
    """LoRA's operands, as a product takes them: in 16 bits."""
    return [each if each.itemsize == 2 else to_dtype(each, torch.bfloat16) for each in pair] or [None, None]


def dgrad(
    saved: Saved,
    grad: Operand,
    matrix: Any,
    pair: tuple[Tensor, ...],
    dtype: torch.dtype,
    derivatives: tuple[MaybeTensor, MaybeTensor],
    addend: MaybeTensor,
) -> Any:
    """The input's gradient and its tensorwise scale, if that is found on the way; then the same for the second."""
    weight = saved.matrix or _quantize_weight(matrix, saved.is_rowwise, saved.scale, False, True)[1]
    interval = INTERVAL if grad.values.shape[-1] > _LONGEST_UNPROMOTED else 0
    operands = (*grad, *weight, *second_pair(pair and (pair[0], pair[1].t())), dtype, interval)
    if derivatives[0] is not None and addend is None:
        return float8_linear_derivatives(*operands, *derivatives, not saved.is_rowwise)
    grad_x = float8_linear(*operands, None, addend)
    first, second = [None if each is None else mul_op(grad_x, each) for each in derivatives]
    return grad_x if first is None else first, None, second, None


def wgrad(saved: Any, transposed_grad: Operand, dtype: MaybeDType, total: MaybeTensor) -> MaybeTensor:
    """It is added to `total`, if there is one."""
    operands = (*transposed_grad, *saved.input, None, None)
    if total is None:
        return float8_linear(*operands, dtype, INTERVAL, None, None)
    float8_linear_accumulate(*operands, total, INTERVAL)
    torch.autograd.graph.increment_version(total)
    return None
