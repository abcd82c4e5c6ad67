"""Table lookup, with a deterministic gradient."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_floats, check_indices, complaint, shape_error
from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import widen
from fastops.ops.core.registry import autograd_node, kernel
from fastops.ops.elementwise.arithmetic import add_op


@kernel("embedding", "(Tensor ids, Tensor table, SymInt padding_id, bool scale_by_frequency) -> Tensor")
def embedding_op(ids: Tensor, table: Tensor, padding_id: int, scale_by_frequency: bool) -> Tensor:
    return table.index_select(0, ids.flatten()).view(*ids.shape, table.shape[1])


@kernel("embedding", "(Tensor grad, Tensor ids, SymInt rows, SymInt padding_id, bool scale_by_frequency) -> Tensor")
def embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding_id: int, scale_by_frequency: bool) -> Tensor:
    ids, grad = ids.flatten(), widen(grad).reshape(ids.numel(), grad.shape[-1])
    total = grad.new_zeros(rows, grad.shape[1]).index_add(0, ids, grad)
    if padding_id >= 0:
        total[padding_id] = 0
    return total / torch.bincount(ids, minlength=rows).clamp(min=1)[:, None] if scale_by_frequency else total


@kernel("embedding", "(Tensor(a!) table, Tensor rows, Tensor ids, SymInt padding_id=-1) -> ()")
def embedding_backward_accumulate(table: Tensor, rows: Tensor, ids: Tensor, padding_id: int = -1) -> None:
    table += embedding_backward.body(rows, ids, len(table), padding_id, False)


embedding_op.outputs(lambda ids, table, *_: table.new_empty((*ids.shape, table.shape[1])))
embedding_backward.outputs(lambda grad, ids, rows, *_: grad.new_empty((rows, grad.shape[-1])))
embedding_op.cost = Cost(
    argument_bytes=lambda ids, table, *_: ids.nbytes + ids.numel() * table.shape[1] * table.itemsize
)
embedding_backward_accumulate.cost = Cost(argument_bytes=lambda table, rows, ids, *_: ids.nbytes + 3 * rows.nbytes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ids, table, *ctx.options = inputs
    ctx.rows = table.shape[0]
    ctx.save_for_backward(ids)


@embedding_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
    return None, embedding_backward(grad, *ctx.saved_tensors, ctx.rows, *ctx.options)


def _tied_forward(ctx: Any, ids: Tensor, table: Tensor, padding_id: int) -> tuple[Tensor, Tensor]:
    ctx.save_for_backward(ids)
    ctx.padding_id, ctx.is_differentiated_twice = padding_id, False
    return embedding_op(ids, table, padding_id, False), table.detach()


def _tied_backward(ctx: Any, grad_rows: Tensor, grad_table: Tensor) -> tuple[None, Tensor, None]:
    (ids,) = ctx.saved_tensors
    if torch.is_grad_enabled() or not grad_table.is_contiguous() or ctx.is_differentiated_twice:
        ctx.is_differentiated_twice = True  # From now on the gradient may have several owners.
        of_rows = embedding_backward(grad_rows, ids, len(grad_table), ctx.padding_id, False)
        return None, add_op(grad_table, of_rows), None
    embedding_backward_accumulate(grad_table, grad_rows, ids, ctx.padding_id)
    return None, grad_table, None


_tied = autograd_node("tied_embedding", _tied_forward, _tied_backward)


def _checked_padding(input: Tensor, weight: Tensor, padding_idx: int | None) -> int:
    check_floats("embedding", weight=weight)
    check_indices("embedding", "input", input, weight.device)
    if weight.dim() != 2:
        raise shape_error("embedding", "weight", weight, "[rows, width]")
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(complaint("embedding", "padding_idx", padding_idx, f"{-rows} to {rows - 1}"))
    return -1 if padding_idx is None else padding_idx % rows


def tied_embedding(input: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor, Tensor]:
    """The rows, and an alias of the table for a tied output layer.

    Backward adds the rows' gradient to the alias's in place, which spares two passes over the table. So the alias must
    go only to ops whose gradient for it is their own.
    """
    return _tied(input, weight, _checked_padding(input, weight, padding_idx))


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """As `torch.nn.functional.embedding`, without `max_norm` and `sparse`."""
    padding_id = _checked_padding(input, weight, padding_idx)
    if max_norm is not None:
        raise NotImplementedError(complaint("embedding", "max_norm", max_norm, "None"))
    if sparse:
        raise NotImplementedError(complaint("embedding", "sparse", sparse, "False"))
    return embedding_op(input, weight, padding_id, scale_grad_by_freq)
