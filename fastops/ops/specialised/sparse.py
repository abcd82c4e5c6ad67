"""A sparse CSR matrix times a dense one."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_dtype, check_floats, check_indices, check_shape, complaint, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import matmul_dtype, widen
from fastops.ops.core.layout import empty_if
from fastops.ops.core.offsets import check_offsets, span_of_each
from fastops.ops.core.registry import kernel

_OP = "sparse_mm"
_OPERANDS = "Tensor offsets, Tensor columns, Tensor values, Tensor dense"
_MAX_SIZE = 2**31 - 1


def _weighted_rows(count: int, targets: Tensor, values: Tensor, source: Tensor, sources: Tensor) -> Tensor:
    """Summed in float64, because `index_add_` takes the terms one by one."""
    terms = values.double()[:, None] * source.index_select(0, sources)
    return terms.new_zeros(count, source.shape[1]).index_add_(0, targets, terms)


@kernel("sparse", f"({_OPERANDS}) -> Tensor")
def sparse_mm_op(offsets: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    if ((columns < 0) | (columns >= len(dense))).any():
        raise IndexError(complaint(_OP, "a column index", "out of range", f"0 to {len(dense) - 1}"))
    return _weighted_rows(len(offsets) - 1, span_of_each(_OP, offsets, len(values)), values, dense, columns)


@kernel("sparse", f"(Tensor grad, {_OPERANDS}, bool wants_values, bool wants_dense) -> (Tensor, Tensor)")
def sparse_mm_backward(
    grad: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, dense: Tensor, wants_values: bool, wants_dense: bool
) -> tuple[Tensor | None, ...]:
    rows = span_of_each(_OP, offsets, len(values))
    return (
        (widen(grad)[rows] * widen(dense)[columns]).sum(1) if wants_values else None,
        _weighted_rows(len(dense), columns, values, grad, rows) if wants_dense else None,
    )


sparse_mm_op.outputs(lambda offsets, columns, values, dense: dense.new_empty((offsets.shape[0] - 1, dense.shape[1])))


@sparse_mm_backward.outputs
def _(
    grad: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, dense: Tensor, *wanted: bool
) -> tuple[Tensor, ...]:
    return empty_if(wanted[0], values, values.shape), empty_if(wanted[1], dense, dense.shape)


sparse_mm_op.cost = Cost(flops=lambda offsets, columns, values, dense: 2 * values.numel() * dense.shape[1], operand=3)
sparse_mm_backward.cost = Cost(
    flops=lambda grad, offsets, columns, values, dense, *wanted: 2 * values.numel() * dense.shape[1] * sum(wanted)
)


@sparse_mm_op.gradient(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, *sparse_mm_backward(grad, *ctx.saved_tensors, *ctx.needs_input_grad[2:])


def _parts_of(matrix: Any, dense: Tensor) -> tuple[Tensor, ...]:
    if isinstance(matrix, tuple | list) and len(matrix) == 3:
        return tuple(matrix)
    if not isinstance(matrix, Tensor) or matrix.layout != torch.sparse_csr:
        got = f"in layout {matrix.layout}" if isinstance(matrix, Tensor) else f"of type {type(matrix).__name__}"
        raise TypeError(complaint(_OP, "matrix", got, "a sparse CSR tensor, or (crow_indices, col_indices, values)"))
    if matrix.dim() != 2 or matrix.shape[1] != dense.shape[0]:
        raise shape_error(_OP, "matrix", matrix, f"[rows, {dense.shape[0]}]")
    return matrix.crow_indices(), matrix.col_indices(), matrix.values()


def sparse_mm(matrix: Tensor | tuple[Tensor, Tensor, Tensor], dense: Tensor) -> Tensor:
    """`matrix @ dense`, for a sparse CSR tensor or its parts `(crow_indices, col_indices, values)`.

    A row's columns may come in any order, and may repeat. torch.compile and export can trace only the parts.
    """
    check_floats(_OP, dense=dense)
    if dense.dim() != 2 or dense.shape[0] > _MAX_SIZE:
        raise shape_error(_OP, "dense", dense, "[columns, width], with fewer than 2^31 columns")
    offsets, columns, values = _parts_of(matrix, dense)
    check_floats(_OP, 2, values=values, dense=dense)
    if values.dim() != 1:
        raise shape_error(_OP, "values", values, "[entries]")
    check_indices(_OP, "col_indices", columns, dense.device)
    check_shape(_OP, "col_indices", columns, values.shape)
    check_offsets(_OP, "crow_indices", offsets, values)
    if offsets.shape[0] - 1 > _MAX_SIZE:
        raise shape_error(_OP, "crow_indices", offsets, "fewer than 2^31 rows")
    dtype = matmul_dtype(dense)
    check_dtype(_OP, "values", matmul_dtype(values), dtype)
    return sparse_mm_op(offsets, columns, to_dtype(values, dtype), to_dtype(dense, dtype))
