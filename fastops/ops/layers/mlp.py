"""`down(activation(up(x)))`, or with a gate `down(activation(gate(x)) * up(x))`; plus a residual.

The activation and its derivative never make a pass over memory of their own: both are in the products' epilogues.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.layers import linear
from fastops.ops.layers.weight import Weight, any_trained, fold, prepare_all
from fastops.ops.matrix.linear_kernels import linear_activation_forward, linear_gate_forward


class Weights(NamedTuple):
    gate: Parameters | None
    up: Parameters
    down: Parameters


class Options(NamedTuple):
    activation: str
    dtype: torch.dtype  # of the result and the residual


class Saved(NamedTuple):
    input: MaybeTensor
    gate: linear.Saved | None
    up: linear.Saved
    down: linear.Saved
    by_up: MaybeTensor  # the derivatives of the hidden values by the results of the first layers
    by_gate: MaybeTensor


class Gradients(NamedTuple):
    input: Any
    residual: MaybeTensor
    weights: Weights


def forward(
    x: Tensor,
    residual: MaybeTensor,
    weights: tuple[Weight | None, Weight, Weight] | list[Any],
    options: Options,
    wanted: Wanted | None,
    *,
    keeps_input: bool = True,
) -> tuple[Tensor, Any]:
    gate, up, down = weights
    flows = wanted is not None and (wanted.input is not None or any_trained((gate, up)))
    settings, by_gate = (options.activation, flows, allows_tf32()), None
    if gate is None:
        (up,) = fold(x, up)
        hidden, by_up = linear_activation_forward(x, up.matrix, up.bias, *settings, *up.second_pair)
    else:
        gate, up = fold(x, gate, up)
        second = (*gate.second_pair, *up.second_pair[1:])
        hidden, by_gate, by_up = linear_gate_forward(x, gate.matrix, gate.bias, up.matrix, up.bias, *settings, *second)
    y, saved_down = linear.forward(hidden, residual, down, options.dtype, wanted and Wanted(x.dtype if flows else None))
    if wanted is None:
        return y, None
    kept: Any = x if keeps_input and flows else None
    saved_gate = gate and linear.save(None, gate, wanted)
    return y, Saved(kept, saved_gate, linear.save(None, up, wanted), saved_down, by_up, by_gate)


def backward(saved: Saved, grad: MaybeTensor) -> Gradients:
    """If forward did not keep its input, the gradients of the first layers' parameters are pending."""
    down = linear.backward(saved.down, grad, derivatives=(saved.by_up, saved.by_gate))
    x = saved.input
    up = linear.backward(linear.with_input(saved.up, x), down.input, defer=x is None)
    if saved.gate is None:
        return Gradients(up.input, grad, Weights(None, up.weights, down.weights))
    gate = linear.backward(linear.with_input(saved.gate, x), down.second_input, addend=up.input, defer=x is None)
    return Gradients(gate.input, grad, Weights(gate.weights, up.weights, down.weights))


def _forward(
    x: Tensor, residual: MaybeTensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Saved]:
    return forward(x, residual, prepare_all(weights, x.dtype), options, wanted)


mlp, gated_mlp = Layer("mlp", _forward, backward), Layer("gated_mlp", _forward, backward)
