"""A mixture of experts, on tokens that are sorted already. The addend is the routing weights.

Backward gets the input and the preactivations. It gathers the tokens and makes the hidden values again as it needs
them, and never needs the experts' outputs. `expert_up` and `expert_down` are the halves, for a gate of the caller's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.experts.gate import IS_FLAT_AT_LIMIT, Gate, expert_gate_backward, expert_gate_forward
from fastops.ops.experts.groups import group_sums, grouped_gemm, grouped_wgrad
from fastops.ops.experts.routing import Routing, combine_experts
from fastops.ops.layers.weight import Training, Weight, prepare


class Weights(NamedTuple):
    """Each weight is [experts, out_features, in_features], and may lie transposed."""

    gate_up: Parameters
    down: Parameters


class Options(NamedTuple):
    ids: Tensor
    routing: Routing
    gate: Gate


class SavedUp(NamedTuple):
    input: MaybeTensor
    matrix: MaybeTensor  # if the input needs a gradient
    routing: Routing
    training: Training
    is_transposed: bool


class SavedDown(NamedTuple):
    input: MaybeTensor  # the preactivations
    routing_weights: Tensor
    matrix: Tensor
    bias: MaybeTensor
    options: Options
    training: Training
    is_transposed: bool
    wanted: Wanted


class Saved(NamedTuple):
    up: SavedUp
    down: SavedDown


class Gradients(NamedTuple):
    input: Any
    routing_weights: MaybeTensor
    weights: Any


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(2) != 1 and matrix.stride(1) == 1


def _save_up(x: Tensor, up: Weight, routing: Routing, wanted: Wanted, keeps_input: bool = False) -> SavedUp:
    kept = x if keeps_input or up.training.reads_input else None
    return SavedUp(kept, up.matrix if wanted.input else None, routing, up.training, _is_transposed(up.matrix))


def _weight_gradient(tokens: Tensor, rows: Tensor, saved: SavedUp | SavedDown, routing: Routing) -> Tensor:
    """In the layout of the weight. `tokens` has the model's width, and `rows` the expert's."""
    width_is_last = isinstance(saved, SavedUp) != saved.is_transposed
    settings = width_is_last, saved.training.weight, allows_tf32()
    gradient = grouped_wgrad(tokens, rows, routing.ends, routing.token_of_row, *settings)
    return gradient.mT if saved.is_transposed else gradient


def up_forward(
    x: Tensor, unused: MaybeTensor, parameters: Parameters, routing: Routing, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    up = prepare(parameters, x.dtype)
    rows = grouped_gemm(x, up.matrix.mT, routing.ends, routing.token_of_row, up.bias, x.dtype, True, allows_tf32())
    return rows, wanted and _save_up(x, up, routing, wanted)


def up_backward(saved: SavedUp, grad: MaybeTensor) -> Gradients:
    if grad is None:
        return Gradients(None, None, FROZEN)
    x, matrix, routing, training, _ = saved
    grad_x = grad_weight = grad_bias = None
    if matrix is not None:
        rows = grouped_gemm(grad, matrix, routing.ends, None, None, grad.dtype, False, allows_tf32())
        grad_x = combine_experts(rows, routing.row_of_slot, None)
        del rows
    if x is not None and training.weight:
        grad_weight = _weight_gradient(x, grad, saved, routing)
    if training.bias:
        grad_bias = group_sums(grad, routing.ends, None, None, None, training.bias)
    return Gradients(grad_x, None, training.gradients(grad_weight, grad_bias))


def _project_down(hidden: Tensor, routing_weights: Tensor, down: Weight, routing: Routing) -> Tensor:
    rows = grouped_gemm(hidden, down.matrix.mT, routing.ends, None, down.bias, hidden.dtype, False, allows_tf32())
    return combine_experts(rows, routing.row_of_slot, routing_weights)


def _save_down(rows: MaybeTensor, routing_weights: Tensor, down: Weight, options: Options, wanted: Wanted) -> SavedDown:
    return SavedDown(rows, routing_weights, *down[:2], options, down.training, _is_transposed(down.matrix), wanted)


def down_forward(
    hidden: Tensor, routing_weights: Tensor, parameters: Parameters, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    down = prepare(parameters, hidden.dtype)
    y = _project_down(hidden, routing_weights, down, options.routing)
    return y, wanted and _save_down(hidden, routing_weights, down, options, wanted)


def down_backward(saved: SavedDown, grad: Tensor) -> Gradients:
    preactivations, routing_weights, matrix, bias, (ids, routing, gate), training, _, wanted = saved
    wants = wanted.input is not None, training.weight is not None, wanted.addend is not None
    grad_rows = hidden = grad_routing = grad_weight = grad_bias = None
    if any(wants):
        settings = *gate, IS_FLAT_AT_LIMIT, *wants, allows_tf32()
        grad_rows, hidden, grad_routing = expert_gate_backward(
            grad, matrix, bias, preactivations, ids, routing_weights, *routing, *settings
        )
    if hidden is not None:
        grad_weight = _weight_gradient(grad, hidden, saved, routing)
    if training.bias:
        weighting = routing.token_of_row, routing.slot_of_row, routing_weights
        grad_bias = group_sums(grad, routing.ends, *weighting, training.bias)
    return Gradients(grad_rows, grad_routing, training.gradients(grad_weight, grad_bias))


def forward(
    x: Tensor, routing_weights: Tensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    up, down, routing = prepare(weights.gate_up, x.dtype), prepare(weights.down, x.dtype), options.routing
    flows = wanted is not None and (wanted.input is not None or up.training.is_trained)
    keeps = wanted is not None and (flows or wanted.addend is not None or down.training.reads_input)
    hidden, preactivations = expert_gate_forward(
        x, up.matrix.mT, up.bias, routing.ends, routing.token_of_row, *options.gate, keeps, allows_tf32()
    )
    y = _project_down(hidden, routing_weights, down, routing)
    if wanted is None:
        return y, None
    saved_down = _save_down(
        preactivations, routing_weights, down, options, Wanted(x.dtype if flows else None, wanted.addend)
    )
    return y, Saved(_save_up(x, up, routing, wanted, keeps_input=flows), saved_down)


def backward(saved: Saved, grad: Tensor) -> Gradients:
    down = down_backward(saved.down, grad)
    up = up_backward(saved.up, down.input)
    return Gradients(up.input, down.routing_weights, Weights(up.weights, down.weights))


def _retrace_up(saved: SavedUp, parameters: Parameters, routing: Routing, wanted: Wanted) -> SavedUp:
    """Only a cast has lost its history."""
    return saved._replace(matrix=saved.matrix if saved.matrix is None else _cast_again(parameters, saved.matrix.dtype))


def _cast_again(parameters: Parameters, dtype: torch.dtype) -> Tensor:
    assert parameters.weight is not None
    return to_dtype(parameters.weight, dtype)


def _retrace_down(saved: SavedDown, parameters: Parameters, options: Options, wanted: Wanted) -> SavedDown:
    return saved._replace(matrix=_cast_again(parameters, saved.matrix.dtype))


def _retrace(saved: Saved, weights: Weights, options: Options, wanted: Wanted) -> Saved:
    """Without an input, the preactivations depend on nothing that has a gradient."""
    if saved.up.input is None:
        return Saved(saved.up, _retrace_down(saved.down, weights.down, options, wanted))
    return forward(saved.up.input, saved.down.routing_weights, weights, options, wanted)[1]


experts = Layer("moe", forward, backward, retrace=_retrace)
expert_up = Layer("expert_up", up_forward, up_backward, retrace=_retrace_up)
expert_down = Layer("expert_down", down_forward, down_backward, retrace=_retrace_down)
