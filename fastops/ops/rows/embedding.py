"""Table lookup, with a deterministic gradient."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_floats, check_indices, complaint, shape_error
from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import widen
from fastops.ops.core.gradients import checked_gradients
from fastops.ops.core.registry import kernel


@kernel("embedding", "(Tensor ids, Tensor table, SymInt padding_id, bool scale_by_frequency) -> Tensor")
def look_up(ids: Tensor, table: Tensor, padding_id: int, scale_by_frequency: bool) -> Tensor:
    return table.index_select(0, ids.flatten()).view(*ids.shape, table.shape[1])


@kernel("embedding", "(Tensor grad, Tensor ids, SymInt rows, SymInt padding_id, bool scale_by_frequency) -> Tensor")
def look_up_backward(grad: Tensor, ids: Tensor, rows: int, padding_id: int, scale_by_frequency: bool) -> Tensor:
    ids, grad = ids.flatten(), widen(grad).reshape(ids.numel(), grad.shape[-1])
    total = grad.new_zeros(rows, grad.shape[1]).index_add_(0, ids, grad)
    if padding_id >= 0:
        total[padding_id] = 0
    return total / torch.bincount(ids, minlength=rows).clamp(min=1)[:, None] if scale_by_frequency else total


@kernel("embedding", "(Tensor(a!) table, Tensor rows, Tensor ids) -> ()")
def add_to_rows_(table: Tensor, rows: Tensor, ids: Tensor) -> None:
    table += look_up_backward.body(rows, ids, len(table), -1, False)


look_up.outputs(lambda ids, table, *_: table.new_empty((*ids.shape, table.shape[1])))
look_up_backward.outputs(lambda grad, ids, rows, *_: grad.new_empty((rows, grad.shape[-1])))
look_up.cost = Cost(argument_bytes=lambda ids, table, *_: ids.nbytes + ids.numel() * table.shape[1] * table.itemsize)
add_to_rows_.cost = Cost(argument_bytes=lambda table, rows, ids: ids.nbytes + 3 * rows.nbytes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ids, table, *ctx.options = inputs
    ctx.rows = table.shape[0]
    ctx.save_for_backward(ids)


@look_up.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
    return None, look_up_backward(grad, *ctx.saved_tensors, ctx.rows, *ctx.options)


class FastopsTiedLookUp(torch.autograd.Function):
    """Gives the rows, and an alias of the table for a tied output layer.

    Backward adds the rows' gradient to the alias's in place, which spares two passes over the table. So the alias must
    go to one op alone, whose gradient for it is contiguous and belongs to nothing else.
    """

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return look_up.without_gradient(ids, table, -1, False), table.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        of_rows, of_table = checked_gradients("embedding", grads)
        add_to_rows_(of_table, of_rows, *ctx.saved_tensors)
        return None, of_table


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
    check_floats("embedding", weight=weight)
    check_indices("embedding", "input", input, weight.device)
    if weight.dim() != 2:
        raise shape_error("embedding", "weight", weight, "[rows, width]")
    if max_norm is not None:
        raise NotImplementedError(complaint("embedding", "max_norm", max_norm, "None"))
    if sparse:
        raise NotImplementedError(complaint("embedding", "sparse", sparse, "False"))
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(complaint("embedding", "padding_idx", padding_idx, f"{-rows} to {rows - 1}"))
    return look_up(input, weight, -1 if padding_idx is None else padding_idx % rows, scale_grad_by_freq)
