"""From a router's scores to the experts' rows, and back to the tokens.

A token has k slots, one for each of its experts. Sorted by expert, the slots are the rows of the grouped products.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.plain import check_values
from fastops.ops.core.registry import kernel


class Routing(NamedTuple):
    """All int32. The slots of remote experts come last, and are in no group."""

    ends: Tensor  # of each expert's rows
    row_of_slot: Tensor  # [tokens, k], and -1 for a remote expert
    slot_of_row: Tensor
    token_of_row: Tensor


@kernel("moe", "(Tensor ids, Tensor weights, SymInt experts) -> (Tensor, Tensor, Tensor, Tensor)")
def sort_by_expert(ids: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, ...]:
    """A `Routing`. An expert's rows keep the order of their tokens."""
    is_bad = (ids < 0) | ((ids > experts) & (weights != 0))
    check_values(
        is_bad, f"fastops.moe: an id is out of range; expected 0 to {experts - 1}, or {experts} if it is remote"
    )
    buckets, slots = ids.flatten().clamp(max=experts), torch.arange(ids.numel(), device=ids.device)
    slot_of_row = (buckets.long() * ids.numel() + slots).argsort()
    row_of_slot = slot_of_row.argsort().where(buckets < experts, -1)
    ends = (buckets <= torch.arange(experts, device=ids.device)[:, None]).sum(1)
    return ends, row_of_slot.view(ids.shape), slot_of_row, slot_of_row // max(ids.shape[1], 1)


@sort_by_expert.outputs
def _(ids: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, ...]:
    shapes = (experts,), ids.shape, (ids.numel(),), (ids.numel(),)
    return tuple([ids.new_empty(shape, dtype=torch.int32) for shape in shapes])


def route(ids: Tensor, weights: Tensor, experts: int) -> Routing:
    return Routing(*sort_by_expert(ids, weights.detach(), experts))


def by_slot(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    """[tokens, k, ...], with zeros for a remote expert."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[row_of_slot.long()]


@kernel("moe", "(Tensor rows, Tensor row_of_slot, Tensor? weights) -> Tensor")
def combine_experts(rows: Tensor, row_of_slot: Tensor, weights: MaybeTensor) -> Tensor:
    """The sum of each token's rows, with their weights if there are any."""
    parts = by_slot(widen(rows), row_of_slot)
    return (parts if weights is None else parts * weights.where(row_of_slot >= 0, 0)[..., None]).sum(1)


combine_experts.outputs(lambda rows, row_of_slot, weights: rows.new_empty((row_of_slot.shape[0], rows.shape[1])))


@kernel("moe", "(Tensor scores, SymInt k, bool normalizes, float mark) -> (Tensor, Tensor, Tensor)")
def top_k_experts(scores: Tensor, k: int, normalizes: bool, mark: float) -> tuple[Tensor, ...]:
    """Each token's k largest scores, their experts, and a matrix like the scores with `mark` for these, and else 0.

    Among equals the lower expert wins. If it `normalizes`, the k scores are divided by their sum.
    """
    ids = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = widen(scores).gather(1, ids)
    chosen = torch.zeros_like(scores).scatter(1, ids, mark)
    return weights / weights.sum(1, keepdim=True) if normalizes else weights, ids, chosen


@kernel("moe", "(Tensor grad, Tensor scores, Tensor ids, bool normalizes) -> Tensor")
def top_k_experts_backward(grad: Tensor, scores: Tensor, ids: Tensor, normalizes: bool) -> Tensor:
    grad, scores = widen(grad), widen(scores)
    if normalizes:
        largest = scores.gather(1, ids)
        total = largest.sum(1, keepdim=True)
        grad = (grad - (grad * largest).sum(1, keepdim=True) / total) / total
    return torch.zeros_like(scores).scatter(1, ids, grad)


@top_k_experts.outputs
def _(scores: Tensor, k: int, normalizes: bool, mark: float) -> tuple[Tensor, ...]:
    slots = (scores.shape[0], k)
    return scores.new_empty(slots), scores.new_empty(slots, dtype=torch.int64), scores.new_empty(scores.shape)


top_k_experts_backward.outputs(lambda grad, scores, *_: scores.new_empty(scores.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.normalizes = inputs[2]


@top_k_experts.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (top_k_experts_backward(grad, *ctx.saved_tensors, ctx.normalizes),)
