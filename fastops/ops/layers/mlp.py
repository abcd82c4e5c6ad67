"""`down(activation(up(x)))`, or with a gate `down(activation(gate(x)) * up(x))`; plus a residual.

The activation and its derivative never make a pass over memory of their own: both are in the products' epilogues.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.checks import complaint
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.layers import linear
from fastops.ops.layers.weight import Weight, any_trained, fold, prepare_all, quantize
from fastops.ops.matrix.float8_kernels import float8_linear_activation, float8_linear_gate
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
    scale: MaybeTensor = None,
) -> tuple[Tensor, Any]:
    gate, up, down = weights
    flows = wanted is not None and (wanted.input is not None or any_trained((gate, up)))
    settings, by_gate = (options.activation, flows, allows_tf32()), None
    if up.recipe or (gate and gate.recipe):
        gate, up, (hidden, scale, by_gate, by_up) = _float8_hidden(x, scale, gate, up, down, wanted, settings)
    elif gate is None:
        (up,) = fold(x, up)
        hidden, by_up = linear_activation_forward(x, up.matrix, up.bias, *settings, *up.second_pair)
    else:
        gate, up = fold(x, gate, up)
        second = (*gate.second_pair, *up.second_pair[1:])
        hidden, by_gate, by_up = linear_gate_forward(x, gate.matrix, gate.bias, up.matrix, up.bias, *settings, *second)
    flow = wanted and Wanted(x.dtype if flows else None)
    y, saved_down = linear.forward(hidden, residual, down, options.dtype, flow, scale if up.recipe else None)
    if wanted is None:
        return y, None
    kept: Any = x if keeps_input and flows and (up.keeps_input or (gate and gate.keeps_input)) else None
    saved_gate = gate and linear.save(None, gate, wanted)
    return y, Saved(kept, saved_gate, linear.save(None, up, wanted), saved_down, by_up, by_gate)


def _float8_hidden(
    x: Tensor, scale: MaybeTensor, gate: Weight | None, up: Weight, down: Weight, wanted: Wanted | None, settings: Any
) -> tuple[Weight | None, Weight, Any]:
    """The first layers once they are cast; and the hidden values, their scale, and their two derivatives."""
    settings = (*settings[:2], down.recipe == "tensorwise")
    if gate is None:
        (up,) = quantize(x, fold(x, up), wanted, scale)
        hidden, scale, by_up = float8_linear_activation(*up.float8_operands, x.dtype, up.bias, *settings)
        return None, up, (hidden, scale, None, by_up)
    if gate.recipe != up.recipe:
        raise ValueError(complaint("gated_mlp", "the up layer's float8", up.recipe, f"the gate's, {gate.recipe}"))
    gate, up = quantize(x, fold(x, gate, up), wanted, scale)
    _, _, *of_up, _, up2 = up.float8_operands
    return gate, up, float8_linear_gate(*gate.float8_operands, x.dtype, gate.bias, *settings, *of_up, up2, up.bias)


def backward(saved: Saved, grad: MaybeTensor) -> Gradients:
    """If forward did not keep its input, the gradients of the first layers' parameters are pending."""
    grad_up, _, down, grad_gate, scales = linear.backward(saved.down, grad, derivatives=(saved.by_up, saved.by_gate))
    x, defer = saved.input, saved.input is None
    if saved.gate is not None and grad_up is not None and linear.can_share_dgrad(saved.gate, saved.up):
        up = linear.backward(linear.with_input(saved.up, x)._replace(matrix=None), grad_up, defer=defer).weights
        sibling = grad_up, saved.up.matrix
        gate = linear.backward(linear.with_input(saved.gate, x), grad_gate, defer=defer, sibling=sibling)
        return Gradients(gate.input, grad, Weights(gate.weights, up, down))
    grad_x, _, up, _, _ = linear.backward(linear.with_input(saved.up, x), grad_up, defer=defer, scale=scales[0])
    if saved.gate is None:
        return Gradients(grad_x, grad, Weights(None, up, down))
    del grad_up  # FP8 is done with it, and needs the room for its copies of the other.
    gate = linear.backward(linear.with_input(saved.gate, x), grad_gate, addend=grad_x, defer=defer, scale=scales[1])
    return Gradients(gate.input, grad, Weights(gate.weights, up, down))


def _forward(
    x: Tensor, residual: MaybeTensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Saved]:
    return forward(x, residual, prepare_all(weights, x.dtype), options, wanted)


mlp = Layer("mlp", _forward, backward, has_float8=True)
gated_mlp = Layer("gated_mlp", _forward, backward, has_float8=True)
