"""The loops of linear_cross_entropy's strategies, which linear_log_probs shares.

The rows of grad_logits are yet to be scaled. For the gradient of x, the scale is applied to the product's rows; for
the weight's, to the rows of x. The bias is treated as a weight whose input is 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import copy_into, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator
from fastops.ops.core.layout import empty_if
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.loss.linear_loss_kernels import (
    SUMMARY_SIZE,
    bias_input,
    scale_rows,
    summarize_logits,
)
from fastops.ops.loss.linear_loss_plan import (
    EARLY,
    KEEP,
    KEEP_SOME,
    RECOMPUTE,
    chunks,
    early_chunk,
    kept_classes,
    recomputed_block,
    transposed_classes,
)
from fastops.ops.matrix.gemm import gemm, gemm_into


class Problem(NamedTuple):
    """As in PROBLEM_SCHEMA."""

    x: Tensor
    weight: Tensor
    bias: MaybeTensor
    target: Tensor
    class_weight: MaybeTensor
    ignore_index: int
    smoothing: float
    softcap: float
    z_loss: float

    def of_tokens(self, tokens: slice) -> "Problem":
        return self._replace(x=self.x[tokens], target=self.target[tokens])

    def of_classes(self, classes: slice) -> "Problem":
        return self._replace(weight=self.weight[classes], bias=None if self.bias is None else self.bias[classes])

    @property
    def headroom(self) -> float:
        """Lifts early gradients near 1 / vocabulary out of float16's subnormal range. Only z_loss takes one over 1."""
        if self.x.dtype != torch.float16 or self.class_weight is not None:
            return 1.0
        return 2.0**8 if self.z_loss else 2.0**15


class Gradients(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor


class Notes(NamedTuple):
    """What forward leaves for backward. What its strategy does not need is empty."""

    summaries: Tensor
    row_scales: Tensor
    grad_logits: Tensor


def new_grad_logits(x: Tensor, tokens: int, classes: int) -> Tensor:
    """Each row starts on a cache line."""
    return x.new_empty_strided((tokens, classes), ((classes + 63) // 64 * 64, 1))


def new_gradients(p: Problem, needs: list[bool], *dtypes: torch.dtype) -> Gradients:
    shapes = (p.x.shape, p.weight.shape, p.weight.shape[:1])
    return Gradients(*[empty_if(needs[i], p.x, shapes[i], dtypes[i]) for i in range(3)])


def new_notes(p: Problem, strategy: str, needs: list[bool], workspace: int) -> tuple[Notes, Gradients]:
    tokens, wide = p.x.shape[0], accumulator(p.x.dtype)
    kept = kept_classes(p.x, p.weight, workspace) if strategy == KEEP_SOME else p.weight.shape[0]
    notes = Notes(
        p.x.new_empty((tokens, SUMMARY_SIZE), dtype=wide),
        empty_if(strategy != RECOMPUTE, p.x, (tokens,), wide),
        new_grad_logits(p.x, tokens, kept) if strategy in (KEEP, KEEP_SOME) else p.x.new_empty(0),
    )
    return notes, new_gradients(p, [needed and strategy == EARLY for needed in needs], wide, wide, wide)


def wgrad_into(total: Tensor, grad_logits: Tensor, x: Tensor, accumulate: bool, tf32: bool) -> None:
    if not tf32 or x.dtype != torch.float32:
        return gemm_into(total, grad_logits.t(), x, None, accumulate, tf32)
    for classes in chunks(grad_logits.shape[1], transposed_classes(grad_logits)):
        gemm_into(total[classes], grad_logits[:, classes].t(), x, None, accumulate, tf32)


def run_early(p: Problem, losses: Tensor, notes: Notes, sums: Gradients, needs: list[bool], workspace: int) -> None:
    """Forward, with the gradients of the sum of the losses, times the headroom. The rows of x's are not yet scaled."""
    tf32, chunk = allows_tf32(), early_chunk(p.x, p.weight, needs, workspace)
    memory = new_grad_logits(p.x, chunk, p.weight.shape[0])
    for tokens in chunks(p.x.shape[0], chunk):
        part, grad_logits = p.of_tokens(tokens), memory[: tokens.stop - tokens.start]
        summaries, row_scales = notes.summaries[tokens], notes.row_scales[tokens]
        summarize_logits(losses[tokens], summaries, grad_logits, row_scales, *part, p.headroom, workspace, tf32)
        if needs[0]:
            gemm_into(sums.x[tokens], grad_logits, p.weight, None, False, tf32)
        for total, inputs in parameter_products(sums, needs, part.x, summaries):
            scaled = scale_rows(inputs, row_scales, None, None, 1.0, p.x.dtype)
            wgrad_into(total, grad_logits, scaled, tokens.start > 0, tf32)


def late_gradients(
    p: Problem,
    notes: Notes,
    upstream: tuple[MaybeTensor, MaybeTensor, float],
    write_block: Callable[..., None],
    needs: list[bool],
    weight_dtype: torch.dtype,
    workspace: int,
) -> Gradients:
    """From the grad_logits that forward kept, which lack the three factors of `upstream`, and for the other classes
    from those that `write_block` gives.
    """
    tf32, wide, kept = allows_tf32(), accumulator(p.x.dtype), notes.grad_logits
    done = kept.shape[1] if kept.dim() == 2 else 0
    is_whole, scaling = 0 < done == p.weight.shape[0], (notes.row_scales, *upstream)
    grad_x = None
    if done and needs[0]:  # first, so that its float32 form may be gone before the weight's gradient comes
        grad_x = scale_rows(gemm(kept, p.weight[:done], wide, tf32), *scaling, p.x.dtype if is_whole else wide)
    grads = new_gradients(p, [needs[0] and not done, *needs[1:]], wide, weight_dtype, wide)
    grads = grads if grad_x is None else grads._replace(x=grad_x)
    for total, inputs in parameter_products(grads, needs, p.x, notes.summaries) if done else ():
        wgrad_into(total[:done], kept, scale_rows(inputs, *scaling, p.x.dtype), False, tf32)
    if not is_whole:
        _recompute_classes(p, notes.summaries, write_block, grads, needs, max(workspace - kept.nbytes, 1), done)
    return grads._replace(x=to_dtype(grads.x, p.x.dtype))


def _recompute_classes(
    p: Problem,
    summaries: Tensor,
    write_block: Callable[..., None],
    grads: Gradients,
    needs: list[bool],
    workspace: int,
    first: int,
) -> None:
    """Those from `first` on, whose grad_logits `write_block` gives. The gradient of x holds the others' share."""
    tf32, wide = allows_tf32(), accumulator(p.x.dtype)
    block = recomputed_block(p.x, p.weight[first:], workspace)
    memory, token_chunks = new_grad_logits(p.x, *block), chunks(p.x.shape[0], block[0])
    # Several chunks of tokens add up in the wide dtype, for one block's classes at a time.
    rounds_late = needs[1] and len(token_chunks) > 1 and grads.weight.dtype != wide
    slab = empty_if(rounds_late, p.x, (block[1], p.x.shape[1]), wide)
    for classes in chunks(p.weight.shape[0], block[1], first):
        head, count = p.of_classes(classes), classes.stop - classes.start
        sums = Gradients(grads.x, slab[:count] if rounds_late else grads.weight[classes], grads.bias[classes])
        for tokens in token_chunks:
            part, grad_logits = head.of_tokens(tokens), memory[: tokens.stop - tokens.start, :count]
            write_block(grad_logits, part, tokens, classes.start)
            if needs[0]:
                gemm_into(sums.x[tokens], grad_logits, head.weight, None, classes.start > 0, tf32)
            for total, inputs in parameter_products(sums, needs, part.x, summaries[tokens]):
                wgrad_into(total, grad_logits, to_dtype(inputs, p.x.dtype), tokens.start > 0, tf32)
        if rounds_late:
            copy_into(grads.weight[classes], sums.weight)


def parameter_products(
    grads: Gradients, needs: list[bool], x: Tensor, summaries: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """For the weight and the bias, where needed: the gradient as a matrix, and what multiplies the logits' gradient."""
    weight = [(grads.weight, x)] if needs[1] else []
    return weight + ([(grads.bias[:, None], bias_input(summaries))] if needs[2] else [])
