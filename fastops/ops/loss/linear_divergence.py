"""The divergence between the distributions of two output layers, a chunk of tokens at a time.

Both heads' logits are stored unrounded: their difference is what counts, and it shrinks as the student learns. For a
frozen student layer forward computes the input's gradient, short of the upstream factor. Otherwise backward makes the
logits again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.checks import check_constant, check_floats, check_mixable, complaint, shape_error
from fastops.ops.core.copy import cast_op, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator
from fastops.ops.core.layout import empty_if
from fastops.ops.core.registry import composite
from fastops.ops.core.torch_internals import allows_tf32, is_transformed
from fastops.ops.elementwise.arithmetic import add_op, mul_op
from fastops.ops.loss.head import checked_head, checked_workspace, needed_gradients, scale_and_cap, through_logits
from fastops.ops.loss.linear_loss_plan import chunks, divergence_chunk, head_workspace
from fastops.ops.loss.linear_loss_strategies import new_grad_logits, wgrad_into
from fastops.ops.loss.log_prob_kernels import divergence_into, divergence_shares, entropy_of, logits_of
from fastops.ops.matrix.gemm import gemm_into
from fastops.ops.matrix.linear_kernels import linear_backward

_HEADS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor teacher_x, Tensor teacher_weight, Tensor? teacher_bias, float beta,"
    " float scale, float softcap, float teacher_scale, float teacher_softcap, SymInt workspace_bytes"
)


class Heads(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: MaybeTensor
    teacher_x: Tensor
    teacher_weight: Tensor
    teacher_bias: MaybeTensor
    beta: float
    scale: float
    softcap: float
    teacher_scale: float
    teacher_softcap: float
    workspace: int


def _chunks(heads: Heads, weight: Tensor, with_gradient: bool) -> Iterator[tuple[slice, Any, list[Tensor]]]:
    """For each, its tokens, room for the gradient of its logits, and both heads' logits."""
    x, classes, tf32 = heads.x, weight.shape[0], allows_tf32()
    chunk, wide = divergence_chunk(x, weight, heads.workspace), x.new_empty(0, dtype=accumulator(x.dtype))
    layers = (
        (x, weight, heads.bias),
        (heads.teacher_x, to_dtype(heads.teacher_weight, heads.teacher_x.dtype), heads.teacher_bias),
    )
    memory = [new_grad_logits(like, chunk, classes) for like in (wide, wide, *[x] * with_gradient)]
    for tokens in chunks(x.shape[0], chunk):
        parts = [each[: tokens.stop - tokens.start] for each in memory]
        for logits, (inputs, matrix, bias) in zip(parts, layers, strict=False):
            gemm_into(logits, inputs[tokens], matrix.t(), bias, False, tf32)
        yield tokens, parts[2] if with_gradient else None, parts[:2]


@composite(f"({_HEADS}, bool is_early) -> (Tensor divergence, Tensor entropy, Tensor early)")
def linear_divergence_op(*arguments: Any) -> tuple[Tensor, ...]:
    heads, is_early = Heads(*arguments[:-1]), arguments[-1]
    x, weight, wide = heads.x, to_dtype(heads.weight, heads.x.dtype), accumulator(heads.x.dtype)
    results, early = x.new_empty((x.shape[0], 2), dtype=wide), empty_if(is_early, x, x.shape, wide)
    for tokens, grad_logits, logits in _chunks(heads, weight, is_early):
        divergence_into(results[tokens], grad_logits, *logits, None, 1.0, *heads[6:11])
        if is_early:
            gemm_into(early[tokens], grad_logits, weight, None, False, allows_tf32())
    return cast_op(results[:, 0], wide, True), cast_op(results[:, 1], wide, True), early


@linear_divergence_op.outputs
def _(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    wide = accumulator(x.dtype)
    return (
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(x.shape[0], dtype=wide),
        empty_if(rest[-1], x, x.shape, wide),
    )


def _new_gradients(heads: Heads, needs: list[bool]) -> tuple[Tensor, ...]:
    x, wide = heads.x, accumulator(heads.x.dtype)
    shapes = ((x.shape, x.dtype), (heads.weight.shape, wide), (heads.weight.shape[:1], wide))
    return tuple([empty_if(needed, x, shape, dtype) for needed, (shape, dtype) in zip(needs, shapes, strict=True)])


@composite(f"({_HEADS}, Tensor grad, bool[] needs) -> (Tensor, Tensor, Tensor)")
def linear_divergence_backward(*arguments: Any) -> tuple[Tensor, ...]:
    heads, (grad, needs), tf32 = Heads(*arguments[:-2]), arguments[-2:], allows_tf32()
    weight, (grad_x, grad_weight, grad_bias) = to_dtype(heads.weight, heads.x.dtype), _new_gradients(heads, needs)
    for tokens, grad_logits, logits in _chunks(heads, weight, True):
        divergence_into(None, grad_logits, *logits, grad[tokens], 1.0, *heads[6:11])
        if needs[0]:
            gemm_into(grad_x[tokens], grad_logits, weight, None, False, tf32)
        if needs[1]:
            wgrad_into(grad_weight, grad_logits, heads.x[tokens], tokens.start > 0, tf32)
        if needs[2]:
            share = linear_backward(grad_logits, None, None, grad_bias.dtype, None, None, None, None, tf32)[3]
            grad_bias = add_op(grad_bias, share) if tokens.start else share
    return grad_x, grad_weight, grad_bias


linear_divergence_backward.outputs(lambda *arguments: _new_gradients(Heads(*arguments[:-2]), arguments[-1]))


def _plain(heads: Heads) -> tuple[Tensor, Tensor]:
    x, weight, bias, teacher_x, teacher_weight, teacher_bias = heads[:6]
    log_p = logits_of(x, weight.to(x.dtype), bias, heads.scale, heads.softcap).log_softmax(1)
    log_q = logits_of(teacher_x, teacher_weight.to(teacher_x.dtype), teacher_bias, *heads[9:11]).log_softmax(1)
    of_student, of_teacher = divergence_shares(log_p, log_q, heads.beta)
    return (of_student + of_teacher).sum(1), entropy_of(log_p).detach()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, ctx.is_early = inputs[6:-1], inputs[-1]
    ctx.save_for_backward(*inputs[:6], output[2])


@linear_divergence_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> list[MaybeTensor]:
    (*tensors, early), needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    heads = Heads(*tensors, *ctx.options)
    if torch.is_grad_enabled():
        return through_logits(lambda *layer: _plain(Heads._make((*layer, *heads[3:]))), heads[:3], needs, (grad,))
    if ctx.is_early and not any(needs[1:]):
        return [to_dtype(mul_op(early, grad[:, None]), heads.x.dtype)]
    grads = linear_divergence_backward(*heads, grad, needs)
    return [to_dtype(grads[i], tensors[i].dtype) if needs[i] else None for i in range(3)]


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: MaybeTensor = None,
    teacher_bias: MaybeTensor = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    return_entropy: bool = False,
    workspace_bytes: int | None = None,
) -> Any:
    """Each token's divergence between a student's distribution p and a teacher's q, without holding their logits whole.

    The logits are as in `linear_log_probs`. The two heads share their classes and tokens, but may differ in width. The
    teacher gets no gradient, so detach it. The results are float32 for a half type.

    Args:
        beta: 0 gives KL(q, p), and 1 gives KL(p, q). Between them it is the Jensen-Shannon divergence
            `beta * KL(q, m) + (1 - beta) * KL(p, m)`, with `m = beta * q + (1 - beta) * p`.
        return_entropy: also returns the student's entropy, which has no gradient.
        workspace_bytes: about what the logits may take.
    """
    op = "linear_divergence"
    x = checked_head(op, "", input, linear_weight, linear_bias)
    teacher_x = checked_head(op, "teacher_", teacher_input, teacher_weight, teacher_bias)
    if teacher_input.shape[:-1] != input.shape[:-1]:
        raise shape_error(op, "teacher_input", teacher_input, f"the tokens of input, {tuple(input.shape[:-1])}")
    if teacher_weight.shape[0] != linear_weight.shape[0]:
        raise shape_error(op, "teacher_weight", teacher_weight, f"[{linear_weight.shape[0]}, features]")
    check_floats(op, input=input, teacher_input=teacher_input)
    check_mixable(op, "the dtype of teacher_input", accumulator(teacher_x.dtype), x.dtype)
    for name, tensor in (
        ("teacher_input", teacher_input),
        ("teacher_weight", teacher_weight),
        ("teacher_bias", teacher_bias),
    ):
        if tensor is not None:
            check_constant(op, name, tensor)
    if isinstance(beta, bool) or not isinstance(beta, int | float) or not 0 <= beta <= 1:
        raise ValueError(complaint(op, "beta", beta, "0 to 1"))
    curve = scale_and_cap(op, "", logit_scale, softcap, temperature)
    teacher_curve = scale_and_cap(op, "teacher_", teacher_logit_scale, teacher_softcap, temperature)
    needs = needed_gradients(input, linear_weight, linear_bias)
    workspace = checked_workspace(op, workspace_bytes, max(head_workspace(linear_weight, needs), 1 << 30))
    heads = Heads(
        x,
        linear_weight,
        linear_bias,
        teacher_x,
        teacher_weight,
        teacher_bias,
        float(beta),
        *curve,
        *teacher_curve,
        workspace,
    )
    # An early gradient is rounded before the loss scale is known, and in float16 it would underflow.
    is_early = needs == [True, False, False] and x.dtype != torch.float16
    results = _plain(heads) if is_transformed() else linear_divergence_op(*heads, is_early)
    divergence, entropy = [each.view(input.shape[:-1]) for each in results[:2]]
    return (divergence, entropy) if return_entropy else divergence
