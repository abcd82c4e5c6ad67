"""The kernels of linear_log_probs and linear_divergence. csrc/linear_loss explains their arguments."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.registry import kernel
from fastops.ops.loss.linear_loss_kernels import bias_input, cap_derivative, capped, grad_logits_of, summarize
from fastops.ops.loss.loss_kernels import checked_labels

HEAD_SCHEMA = "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float scale, float softcap"
# The columns of a token's statistics.
LOG_PROB, ENTROPY, LOG_SUM_SQUARES, MEAN_LOGIT, IS_TOP1, LOG_TOTAL = range(STATISTICS_SIZE := 6)


def logits_of(x: Tensor, weight: Tensor, bias: MaybeTensor, scale: float, softcap: float) -> Tensor:
    return capped(scale * (widen(x) @ widen(weight).T + (0 if bias is None else bias)), softcap)


def _times(probability: Tensor, value: Tensor) -> Tensor:
    """A class without probability adds nothing, even if its logarithm is -inf."""
    return probability * torch.where(probability == 0, 0, value)


def entropy_of(log_probs: Tensor) -> Tensor:
    return -_times(log_probs.exp(), log_probs).sum(-1)


def _statistics(z: Tensor, losses: Tensor, summaries: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    if not z.shape[1]:
        return z.new_zeros(len(z), STATISTICS_SIZE)
    log_probs, labels = z.log_softmax(1), checked_labels(target, z.shape[1], ignore_index)
    columns = [-losses, entropy_of(log_probs), (2 * log_probs).logsumexp(1), z.nan_to_num(neginf=0).mean(1)]
    columns += [z.argmax(1) == labels, (z - summaries[:, :1]).logsumexp(1)]
    return torch.where(bias_input(summaries) == 0, 0, torch.stack(columns, 1))


@kernel(
    "linear_loss",
    "(Tensor(a!) losses, Tensor(b!) summaries, Tensor(c!) statistics, Tensor(d!)? grad_logits, Tensor(e!)? row_scales,"
    f" {HEAD_SCHEMA}, float headroom, SymInt workspace_bytes, bool tf32) -> ()",
)
def summarize_log_probs(
    losses: Tensor, summaries: Tensor, statistics: Tensor, grad_logits: MaybeTensor, row_scales: Tensor, *rest: Any
) -> None:
    """As `summarize_logits`, with statistics. grad_logits may lack the last classes, and are yet to be scaled."""
    x, weight, bias, target, ignore_index, scale, softcap, headroom, workspace_bytes, _ = rest
    chunk = max(workspace_bytes // max(len(weight) * x.element_size(), 1), 1)
    for start in range(0, len(x), chunk):
        rows = slice(start, start + chunk)
        z = logits_of(x[rows], weight, bias, scale, softcap)
        losses[rows], summaries[rows] = summarize(z, target[rows], None, ignore_index, 0.0, softcap, 0.0)
        statistics[rows] = _statistics(z, losses[rows], summaries[rows], target[rows], ignore_index)
        if grad_logits is not None:
            kept = z[:, : grad_logits.shape[1]]
            grad_logits[rows] = headroom * grad_logits_of(kept, summaries[rows], target[rows], 0.0, softcap)
            row_scales[rows] = bias_input(summaries[rows])[:, 0]


@kernel(
    "linear_loss",
    f"(Tensor(a!) out, Tensor summaries, Tensor statistics, Tensor? grad, Tensor? grad_entropy, {HEAD_SCHEMA},"
    " SymInt first_class, SymInt vocabulary, bool tf32) -> ()",
)
def log_prob_gradient_into(
    out: Tensor, summaries: Tensor, statistics: Tensor, grad: MaybeTensor, grad_entropy: MaybeTensor, *rest: Any
) -> None:
    """The gradient of the product, before its scale. The weight and bias start at `first_class`."""
    x, weight, bias, target, _, scale, softcap, first_class, _, _ = rest
    z = logits_of(x, weight, bias, scale, softcap)
    total = torch.zeros_like(z)
    if grad is not None:
        total -= widen(grad).reshape(-1, 1) * grad_logits_of(z, summaries, target - first_class, 0.0, softcap)
    if grad_entropy is not None:
        log_probs = z - summaries[:, :1] - statistics[:, LOG_TOTAL, None]
        by_logits = -_times(log_probs.exp(), log_probs + statistics[:, ENTROPY, None]) * cap_derivative(z, softcap)
        total += widen(grad_entropy).reshape(-1, 1) * by_logits
    out.copy_(torch.where(bias_input(summaries) == 0, 0, scale * total))


def _logit_flops(*arguments: Any) -> int:
    return 2 * arguments[5].numel() * arguments[6].shape[0]


summarize_log_probs.cost = log_prob_gradient_into.cost = Cost(flops=_logit_flops, operand=5)


def divergence_shares(log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Any, Any]:
    """Each class's part of the student's sum and of the teacher's."""
    p, q = log_p.exp(), log_q.exp()
    gap = torch.where((p == 0) & (q == 0), 0, log_p - log_q)
    if beta in (0, 1):
        return (_times(p, gap), 0) if beta else (0 * p, _times(q, -gap))
    # log(m) less the larger logarithm, which keeps its relative accuracy as the two distributions meet.
    below, above = torch.where(gap > 0, 0, gap), torch.where(gap > 0, -gap, 0)
    mixed = ((1 - beta) * below.expm1() + beta * above.expm1()).log1p()
    return (1 - beta) * _times(p, below - mixed), beta * _times(q, above - mixed)


@kernel(
    "linear_loss",
    "(Tensor(a!)? results, Tensor(b!)? grad_logits, Tensor student, Tensor teacher, Tensor? grad, float constant,"
    " float beta, float scale, float softcap, float teacher_scale, float teacher_softcap) -> ()",
)
def divergence_into(
    results: MaybeTensor, grad_logits: MaybeTensor, student: Tensor, teacher: Tensor, *rest: Any
) -> None:
    """Each token's divergence and the student's entropy; and the gradient of its logits, times `grad * constant`."""
    grad, constant, beta, scale, softcap, teacher_scale, teacher_softcap = rest
    z = capped(scale * student, softcap)
    log_p, log_q = z.log_softmax(1), capped(teacher_scale * teacher, teacher_softcap).log_softmax(1)
    of_student, of_teacher = divergence_shares(log_p, log_q, beta)
    if results is not None:
        results.copy_(torch.stack([(of_student + of_teacher).sum(1), entropy_of(log_p)], 1))
    if grad_logits is not None:
        by_z = of_student - log_p.exp() * of_student.sum(1, keepdim=True) if beta else log_p.exp() - log_q.exp()
        upstream = constant * scale * (1 if grad is None else widen(grad).reshape(-1, 1))
        grad_logits.copy_(by_z * cap_derivative(z, softcap) * upstream)
