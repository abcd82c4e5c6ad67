"""The kernels of linear_cross_entropy. csrc/linear_loss/linear_loss.h explains grad_logits and summaries."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.registry import kernel
from fastops.ops.loss.loss_kernels import checked_labels

# Ops pass these on together, as `*problem`.
PROBLEM_SCHEMA = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight,"
    " int ignore_index, float smoothing, float softcap, float z_loss"
)
SUMMARY_SIZE = 4


def bias_input(summaries: Tensor) -> Tensor:
    """The column of ones that the bias multiplies, with zeros for ignored tokens."""
    return summaries[:, 3:]


def capped(logits: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def _logits(x: Tensor, weight: Tensor, bias: MaybeTensor, softcap: float) -> Tensor:
    return capped(widen(x) @ widen(weight).T + (0 if bias is None else bias), softcap)


def cap_derivative(z: Tensor, softcap: float) -> Tensor | float:
    return 1 - (z / softcap) ** 2 if softcap else 1.0


def _times_upstream(scale: Tensor, grad: MaybeTensor, factor: MaybeTensor, constant: float = 1.0) -> Tensor:
    upstream = constant * (1 if grad is None else widen(grad).reshape(-1, 1)) * (1 if factor is None else factor)
    return torch.where(scale == 0, 0, scale * upstream)


def summarize(z: Tensor, target: Tensor, class_weight: MaybeTensor, *options: Any) -> tuple[Tensor, Tensor]:
    ignore_index, smoothing, softcap, z_loss = options
    classes, counts = z.shape[1], (target != ignore_index)[:, None]
    labels = checked_labels(target, classes, ignore_index)[:, None]
    if not counts.any():
        return z.new_zeros(len(z)), z.new_zeros(len(z), SUMMARY_SIZE)
    weights = z.new_ones(classes) if class_weight is None else widen(class_weight)
    on_target, spread = (1 - smoothing) * weights[labels], smoothing / classes * weights
    reference, z_target = z.amax(1, keepdim=True), z.gather(1, labels)
    # The target stays out of the sum, so that a confident token's loss and gradient do not cancel.
    power, others = (z_target - reference).exp(), (z - reference).exp().scatter_(1, labels, 0).sum(1, keepdim=True)
    log_total = (others + (z_target - reference).expm1()).log1p()
    lse = reference + log_total
    loss = on_target * (reference - z_target + log_total) + z_loss * lse**2
    if smoothing:
        loss += ((reference - z + log_total) * spread).sum(1, keepdim=True)
    further_mass = spread.sum() + 2 * z_loss * lse
    per_power = (on_target + further_mass) / (others + power)
    grad_target = (further_mass * power - on_target * others) / (others + power) - spread[labels]
    summaries = torch.cat([reference, per_power, grad_target * cap_derivative(z_target, softcap), counts], 1)
    return torch.where(counts, loss, 0)[:, 0], torch.where(counts, summaries, 0)


def grad_logits_of(z: Tensor, summaries: Tensor, target: Tensor, spread: Tensor | float, softcap: float) -> Tensor:
    reference, per_power, grad_target, counts = summaries.split(1, 1)
    grad_logits = (per_power * (z - reference).exp() - spread) * cap_derivative(z, softcap)
    is_target = target[:, None] == torch.arange(z.shape[1], device=z.device)
    return torch.where(counts == 0, 0, torch.where(is_target, grad_target, grad_logits))


def _spread(class_weight: MaybeTensor, smoothing: float, classes: slice, vocabulary: int) -> Tensor | float:
    return smoothing / max(vocabulary, 1) * (1.0 if class_weight is None else widen(class_weight[classes]))


@kernel(
    "linear_loss",
    "(Tensor(a!) losses, Tensor(b!) summaries, Tensor(c!)? grad_logits, Tensor(d!)? row_scales,"
    f" {PROBLEM_SCHEMA}, float headroom, SymInt workspace_bytes, bool tf32) -> ()",
)
def summarize_logits(
    losses: Tensor, summaries: Tensor, grad_logits: MaybeTensor, row_scales: Tensor, *rest: Any
) -> None:
    """Writes each token's loss and summary. `grad_logits * row_scales[:, None]` is the gradient times `headroom`,
    for the first classes or for all.
    """
    x, weight, bias, target, class_weight, *options, headroom, workspace_bytes, _ = rest
    smoothing, softcap = options[1:3]
    chunk = max(workspace_bytes // max(len(weight) * x.element_size(), 1), 1)
    for start in range(0, len(x), chunk):
        rows = slice(start, start + chunk)
        z = _logits(x[rows], weight, bias, softcap)
        losses[rows], summaries[rows] = summarize(z, target[rows], class_weight, *options)
        if grad_logits is not None:
            kept = slice(grad_logits.shape[1])
            spread = _spread(class_weight, smoothing, kept, len(weight))
            grad_logits[rows] = headroom * grad_logits_of(z[:, kept], summaries[rows], target[rows], spread, softcap)
            row_scales[rows] = bias_input(summaries[rows])[:, 0]


@kernel(
    "linear_loss",
    f"(Tensor(a!) out, Tensor summaries, Tensor grad, Tensor? factor, {PROBLEM_SCHEMA},"
    " SymInt first_class, SymInt vocabulary, bool tf32) -> ()",
)
def logit_gradient_into(out: Tensor, summaries: Tensor, grad: Tensor, factor: MaybeTensor, *rest: Any) -> None:
    """The logits' gradient times `grad * factor`. The weight and bias start at `first_class`."""
    x, weight, bias, target, class_weight, _, smoothing, softcap, _, first_class, vocabulary, _ = rest
    spread = _spread(class_weight, smoothing, slice(first_class, first_class + len(weight)), vocabulary)
    grad_logits = grad_logits_of(_logits(x, weight, bias, softcap), summaries, target - first_class, spread, softcap)
    out.copy_(grad_logits * _times_upstream(bias_input(summaries), grad, factor))


def _logit_flops(*arguments: Any) -> int:
    x, weight = arguments[4:6]
    return 2 * x.numel() * weight.shape[0]


summarize_logits.cost = logit_gradient_into.cost = Cost(flops=_logit_flops, operand=4)


@kernel(
    "linear_loss",
    "(Tensor x, Tensor row_scales, Tensor? grad, Tensor? factor, float constant, ScalarType dtype) -> Tensor",
)
def scale_rows(
    x: Tensor, row_scales: Tensor, grad: MaybeTensor, factor: MaybeTensor, constant: float, dtype: torch.dtype
) -> Tensor:
    return widen(x) * _times_upstream(row_scales[:, None], grad, factor, constant)


scale_rows.outputs(lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1]))
