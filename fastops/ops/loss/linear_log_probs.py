"""Each token's log-probability and entropy under an output layer, in a workspace of a given size.

The upstream gradient is not known in forward, but it is one factor for each row. So forward may keep the logits'
gradient for as many classes as fit, and backward makes the others again. A frozen layer needs only the input's
gradient, which forward then computes, short of that factor.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.checks import check_indices, check_shape, complaint, is_integer
from fastops.ops.core.copy import cast_op, contiguous, merge_dims, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator
from fastops.ops.core.layout import empty_if
from fastops.ops.core.registry import composite
from fastops.ops.core.torch_internals import allows_tf32, is_transformed
from fastops.ops.loss import linear_loss_strategies as strategies
from fastops.ops.loss import log_prob_kernels as kernels
from fastops.ops.loss.head import checked_head, checked_workspace, needed_gradients, scale_and_cap, through_logits
from fastops.ops.loss.linear_loss_kernels import SUMMARY_SIZE, scale_rows
from fastops.ops.loss.linear_loss_plan import chunks, early_chunk, head_workspace, kept_classes
from fastops.ops.loss.linear_loss_strategies import (
    Problem,
    late_gradients,
    new_grad_logits,
    new_gradients,
)
from fastops.ops.loss.log_prob_kernels import HEAD_SCHEMA, STATISTICS_SIZE, log_prob_gradient_into, summarize_log_probs
from fastops.ops.loss.loss_kernels import checked_labels
from fastops.ops.matrix.gemm import gemm_into


class Head(NamedTuple):
    """As in HEAD_SCHEMA."""

    x: Tensor
    weight: Tensor
    bias: MaybeTensor
    target: Tensor
    ignore_index: int
    scale: float
    softcap: float

    @property
    def problem(self) -> Problem:
        return Problem(*self[:4], None, self.ignore_index, 0.0, self.softcap, 0.0)


class Notes(NamedTuple):
    """What forward leaves for backward. What it did not compute is empty."""

    statistics: Tensor
    summaries: Tensor
    row_scales: Tensor
    kept: Tensor  # grad_logits of the first classes
    early: Tensor  # the gradient of x, whose rows are yet to be scaled


def _new_notes(head: Head, kept: int, is_early: bool) -> Notes:
    x, tokens, wide = head.x, head.x.shape[0], accumulator(head.x.dtype)
    return Notes(
        x.new_empty((tokens, STATISTICS_SIZE), dtype=wide),
        x.new_empty((tokens, SUMMARY_SIZE), dtype=wide),
        empty_if(is_early or kept > 0, x, (tokens,), wide),
        new_grad_logits(x, tokens, kept),
        empty_if(is_early, x, x.shape, wide),
    )


@composite(
    f"({HEAD_SCHEMA}, SymInt kept_classes, bool is_early, SymInt workspace_bytes) -> (Tensor log_probs, Tensor entropy,"
    " Tensor statistics, Tensor summaries, Tensor row_scales, Tensor kept, Tensor early)"
)
def linear_log_probs_op(*arguments: Any) -> tuple[Tensor, ...]:
    head, (kept, is_early, workspace), tf32 = Head(*arguments[:7]), arguments[7:], allows_tf32()
    head = head._replace(weight=to_dtype(head.weight, head.x.dtype))
    notes, (x, weight, bias, target, *options) = _new_notes(head, kept, is_early), head
    losses = notes.statistics.new_empty(x.shape[0])
    if is_early:
        chunk = early_chunk(x, weight, [True, False], workspace)
        memory = new_grad_logits(x, chunk, weight.shape[0])
        for tokens in chunks(x.shape[0], chunk):
            results = (losses[tokens], notes.summaries[tokens], notes.statistics[tokens])
            grad_logits, part = (
                memory[: tokens.stop - tokens.start],
                (x[tokens], weight, bias, target[tokens], *options),
            )
            summarize_log_probs(
                *results, grad_logits, notes.row_scales[tokens], *part, head.problem.headroom, workspace, tf32
            )
            gemm_into(notes.early[tokens], grad_logits, weight, None, False, tf32)
    else:
        held, rest = (notes.kept, notes.row_scales) if kept else (None, None), workspace - notes.kept.nbytes
        summarize_log_probs(losses, notes.summaries, notes.statistics, *held, *head, 1.0, max(rest, 1), tf32)
    columns = [notes.statistics[:, column] for column in (kernels.LOG_PROB, kernels.ENTROPY)]
    return *[cast_op(column, column.dtype, True) for column in columns], *notes


@linear_log_probs_op.outputs
def _(*arguments: Any) -> tuple[Tensor, ...]:
    notes = _new_notes(Head(*arguments[:7]), *arguments[7:9])
    return *[notes.statistics.new_empty(notes.statistics.shape[0]) for _ in range(2)], *notes


@composite(
    f"({HEAD_SCHEMA}, Tensor? grad, Tensor? grad_entropy, Tensor statistics, Tensor summaries, Tensor row_scales,"
    " Tensor kept, bool[] needs, ScalarType weight_dtype, SymInt workspace_bytes) -> (Tensor, Tensor, Tensor)"
)
def linear_log_probs_backward(*arguments: Any) -> tuple[Tensor, ...]:
    head, (grad, grad_entropy, statistics, summaries, row_scales, kept, *rest) = Head(*arguments[:7]), arguments[7:]
    (needs, weight_dtype, workspace), x, tf32, wide = rest, head.x, allows_tf32(), accumulator(head.x.dtype)
    p, statistics = head._replace(weight=to_dtype(head.weight, x.dtype)).problem, contiguous(statistics)
    if not summaries.is_contiguous() or summaries.data_ptr() % 16:  # A hook on saved tensors has moved them.
        summaries = cast_op(summaries, wide, True)

    def write_block(out: Tensor, part: Problem, tokens: slice, first_class: int) -> None:
        upstream = [None if each is None else each[tokens] for each in (grad, grad_entropy)]
        place = (first_class, p.weight.shape[0], tf32)
        log_prob_gradient_into(out, summaries[tokens], statistics[tokens], *upstream, *part[:4], *head[4:], *place)

    if grad_entropy is not None:  # What was kept lacks the entropy's share.
        kept, workspace = kept[:, :0], workspace - kept.nbytes
    notes = strategies.Notes(summaries, row_scales, kept)
    return tuple(late_gradients(p, notes, (grad, None, -head.scale), write_block, needs, weight_dtype, workspace))


@linear_log_probs_backward.outputs
def _(*arguments: Any) -> tuple[Tensor, ...]:
    p, (needs, weight_dtype, _) = Head(*arguments[:7]).problem, arguments[-3:]
    return tuple(new_gradients(p, needs, p.x.dtype, weight_dtype, accumulator(p.x.dtype)))


def _plain(head: Head) -> tuple[Tensor, Tensor]:
    x, weight, bias, target, ignore_index, scale, softcap = head
    log_probs = kernels.logits_of(x, weight.to(x.dtype), bias, scale, softcap).log_softmax(1)
    picked = log_probs.gather(1, checked_labels(target, weight.shape[0], ignore_index)[:, None])[:, 0]
    counts = target != ignore_index
    return torch.where(counts, picked, 0), torch.where(counts, kernels.entropy_of(log_probs), 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, (_, ctx.is_early, ctx.workspace) = inputs[4:7], inputs[7:]
    ctx.save_for_backward(*inputs[:4], *output[2:])


@linear_log_probs_op.gradient(_save, outputs=2)
def _(ctx: Any, grad: MaybeTensor, grad_entropy: MaybeTensor) -> list[MaybeTensor]:
    tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    head, notes = Head(*tensors[:4], *ctx.options), Notes(*tensors[4:])
    if torch.is_grad_enabled():
        return through_logits(
            lambda *layer: _plain(Head._make((*layer, *head[3:]))), head[:3], needs, (grad, grad_entropy)
        )
    # An exported graph may be asked for a gradient that was not wanted when it was traced.
    if ctx.is_early and grad_entropy is None and not any(needs[1:]):
        return [
            scale_rows(notes.early, notes.row_scales, grad, None, -head.scale / head.problem.headroom, head.x.dtype)
        ]
    weight_dtype = head.x.dtype if head.weight.dtype == head.x.dtype else accumulator(head.x.dtype)
    grads = linear_log_probs_backward(*head, grad, grad_entropy, *notes[:4], needs, weight_dtype, ctx.workspace)
    return [to_dtype(grads[i], tensors[i].dtype) if needs[i] else None for i in range(3)]


def token_statistics(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: MaybeTensor,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
    workspace_bytes: int | None,
) -> tuple[Tensor, ...]:
    """The log-probabilities and the entropy as vectors; then, without gradients, the columns of `log_prob_kernels`."""
    op = "linear_log_probs"
    x = checked_head(op, "", input, linear_weight, linear_bias)
    check_indices(op, "target", target, input.device)
    check_shape(op, "target", target, input.shape[:-1])
    if not is_integer(ignore_index):
        raise TypeError(complaint(op, "ignore_index", ignore_index, "an integer"))
    options = (ignore_index, *scale_and_cap(op, "", logit_scale, softcap, temperature))
    head, needs = (
        Head(x, linear_weight, linear_bias, merge_dims(target, 0, target.dim()), *options),
        needed_gradients(input, linear_weight, linear_bias),
    )
    workspace = checked_workspace(op, workspace_bytes, head_workspace(linear_weight, needs))
    if is_transformed():
        return _plain(head)
    is_early = needs == [True, False, False]
    kept = kept_classes(x, linear_weight, workspace) if any(needs[1:]) else 0
    return linear_log_probs_op(*head, kept, is_early, workspace)[:3]


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: MaybeTensor = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    workspace_bytes: int | None = None,
) -> Any:
    """`log_softmax(z)[target]` for each token of [..., features] input, without holding z whole.

    z is `softcap * tanh(logit_scale * linear(input, linear_weight, linear_bias) / softcap) / temperature`.
    The results have the shape of `target`, are float32 for a half type, and are zero for an ignored token.

    Args:
        return_entropy: also returns the entropy of each token's distribution, which has a gradient too.
        workspace_bytes: about what the logits may take. The more of them fit, the fewer are computed twice.
    """
    options = (temperature, logit_scale, softcap, ignore_index, workspace_bytes)
    log_probs, entropy = token_statistics(input, linear_weight, target, linear_bias, *options)[:2]
    return (
        (log_probs.view(target.shape), entropy.view(target.shape)) if return_entropy else log_probs.view(target.shape)
    )
