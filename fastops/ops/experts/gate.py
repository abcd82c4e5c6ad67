"""The grouped products that have the gate in their epilogue: the experts' first, and the dgrad of their second."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.registry import kernel
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.experts.groups import gathered, grouped_gemm, padded_empty
from fastops.ops.experts.routing import by_slot


class Gate(NamedTuple):
    """`activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + up_offset)`"""

    layout: str  # of gate and up in a row: "halves" or "interleaved". With "none" the row is the hidden one itself.
    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0


# From this release on, torch.clamp passes no gradient at a bound. In a half type many values are exactly there.
IS_FLAT_AT_LIMIT = torch.__version__ >= "2.14"

_GATE = "str layout, str activation, float alpha, float? limit, float up_offset"


def _evaluate(preactivations: Tensor, gate: Gate, is_flat_at_limit: bool = False) -> tuple[Tensor, list[Tensor]]:
    """The hidden values, and their derivatives by each part of the row."""
    if gate.layout == "none":
        return preactivations, [torch.ones_like(preactivations)]
    halves = (preactivations[:, 0::2], preactivations[:, 1::2])
    g, u = halves if gate.layout == "interleaved" else preactivations.tensor_split(2, 1)
    limit = torch.inf if gate.limit is None else gate.limit
    value, slope = ACTIVATIONS[gate.activation](gate.alpha * g.clamp(max=limit))
    value, up = value / gate.alpha, u.clamp(-limit, limit) + gate.up_offset
    is_flat = torch.ge if is_flat_at_limit and gate.limit is not None else torch.gt
    return value * up, [torch.where(is_flat(g, limit), 0, slope * up), torch.where(is_flat(u.abs(), limit), 0, value)]


@kernel(
    "moe",
    f"(Tensor x, Tensor b, Tensor? bias, Tensor ends, Tensor token_of_row, {_GATE}, bool keeps, bool tf32) "
    "-> (Tensor, Tensor?)",
)
def expert_gate_forward(
    x: Tensor, b: Tensor, bias: MaybeTensor, ends: Tensor, tokens: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """The hidden values, and if it `keeps` them the preactivations. The gate sees those after their rounding."""
    preactivations = grouped_gemm.body(x, b, ends, tokens, bias).to(x.dtype)
    return _evaluate(widen(preactivations), Gate(*options[:-2]))[0], preactivations


@expert_gate_forward.outputs
def _(x: Tensor, b: Tensor, bias: MaybeTensor, ends: Tensor, tokens: Tensor, *options: Any) -> tuple[Any, ...]:
    rows, width, keeps = tokens.shape[0], b.shape[2], options[-2]
    return padded_empty(x, (rows, width // 2)), padded_empty(x, (rows, width)) if keeps else None


@kernel(
    "moe",
    "(Tensor grad, Tensor b, Tensor? bias, Tensor preactivations, Tensor ids, Tensor weights, Tensor ends, "
    f"Tensor row_of_slot, Tensor slot_of_row, Tensor token_of_row, {_GATE}, bool is_flat_at_limit, "
    "bool wants_preactivations, bool wants_hidden, bool wants_weights, bool tf32) -> (Tensor?, Tensor?, Tensor?)",
)
def expert_gate_backward(
    grad: Tensor, b: Tensor, bias: MaybeTensor, preactivations: Tensor, ids: Tensor, weights: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """From the gradient of the layer's result: that of the preactivations, the hidden values times their routing
    weights, and the gradient of those weights. The last is `dot(grad b, hidden)`, so no expert's output is needed.
    """
    (ends, row_of_slot, slot_of_row, tokens), gate = rest[:4], Gate(*rest[4:-5])
    is_local = gathered(row_of_slot.reshape(-1, 1), slot_of_row) >= 0
    # No kernel has written the others' preactivations.
    hidden, derivatives = _evaluate(widen(preactivations).where(is_local, 0), gate, rest[-5])
    weight = gathered(weights.reshape(-1, 1), slot_of_row).where(is_local, 0)
    grad_hidden = grouped_gemm.body(grad, b, ends, tokens, None)
    parts = [grad_hidden * weight * derivative for derivative in derivatives]
    grad_preactivations = torch.stack(parts, 2 if gate.layout == "interleaved" else 1).reshape(preactivations.shape)
    grad_weights = by_slot((grad_hidden * hidden).sum(1), row_of_slot)
    if bias is not None:
        biases = by_slot(widen(bias), ids.where(row_of_slot >= 0, -1))
        grad_weights = grad_weights + (biases * grad[:, None]).sum(2).where(row_of_slot >= 0, 0)
    return grad_preactivations, hidden * weight, grad_weights


@expert_gate_backward.outputs
def _(
    grad: Tensor, b: Tensor, bias: MaybeTensor, preactivations: Tensor, ids: Tensor, weights: Tensor, *rest: Any
) -> tuple[MaybeTensor, ...]:
    wants_preactivations, wants_hidden, wants_weights, _ = rest[-4:]
    return (
        padded_empty(grad, preactivations.shape) if wants_preactivations else None,
        padded_empty(grad, (preactivations.shape[0], b.shape[2])) if wants_hidden else None,
        weights.new_empty(weights.shape) if wants_weights else None,
    )


expert_gate_forward.cost = Cost(flops=lambda x, b, bias, ends, tokens, *_: 2 * tokens.numel() * b.shape[1] * b.shape[2])
expert_gate_backward.cost = Cost(flops=lambda grad, b, bias, saved, *_: 2 * saved.shape[0] * b.shape[1] * b.shape[2])
