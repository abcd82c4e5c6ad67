"""Two-layer MLPs, in which the activation and its gradient never make a pass over memory of their own."""

from typing import Any

from torch import Tensor

from fastops.ops.core.checks import check_choice, check_floats, check_shape, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype
from fastops.ops.core.gradients import dtype_if, may_run_backward
from fastops.ops.core.registry import composite
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.matrix.gemm import allows_tf32
from fastops.ops.matrix.linear import output_dtype
from fastops.ops.matrix.projection import (
    Wanted,
    check_layer,
    layer_gradients,
    operand,
    project,
    project_activated,
    project_gated,
)

_SETTINGS_SCHEMA = "Tensor? residual, ScalarType dtype, str activation, bool keep"


@composite(
    f"(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, {_SETTINGS_SCHEMA})"
    " -> (Tensor y, Tensor rounded2, Tensor hidden, Tensor rounded1, Tensor slope)"
)
def two_layers(
    x: Tensor, w1: Tensor, b1: MaybeTensor, w2: Tensor, b2: MaybeTensor, *settings: Any
) -> tuple[Tensor, ...]:
    (residual, dtype, activation, keep), tf32 = settings, allows_tf32()
    first = project_activated.without_gradient(x, w1, b1, activation, keep, tf32)
    return *project.without_gradient(first[0], w2, b2, residual, dtype, tf32), *first


two_layers.outputs(two_layers.body)


def _save_two_layers(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, w1, b1, w2, b2 = inputs[:5]
    _, rounded2, hidden, rounded1, slope = output
    needs = ctx.needs_input_grad
    ctx.first = Wanted(dtype_if(needs[1], w1), dtype_if(needs[2], b1))
    ctx.second = Wanted(dtype_if(needs[3], w2), dtype_if(needs[4], b2))
    ctx.save_for_backward(
        x if needs[1] else None, hidden if needs[3] else None, slope, operand(w1, rounded1), operand(w2, rounded2)
    )


@two_layers.gradient(_save_two_layers)
def _(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
    x, hidden, slope, w1, w2 = ctx.saved_tensors
    needs, grad_y = ctx.needs_input_grad, to_dtype(grad, w2.dtype)
    if not any(needs[:3]):
        return None, None, None, *layer_gradients(grad_y, hidden, None, ctx.second)[2:], grad
    grad_z, _, *of_second = layer_gradients(grad_y, hidden, w2, ctx.second, slopes=(slope, None))
    grad_x, _, *of_first = layer_gradients(grad_z, x, w1 if needs[0] else None, ctx.first)
    return grad_x, *of_first, *of_second, grad


@composite(
    f"(Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, {_SETTINGS_SCHEMA}) -> (Tensor y, Tensor rounded_down,"
    " Tensor hidden, Tensor rounded_gate, Tensor rounded_up, Tensor gate_slope, Tensor up_slope)"
)
def gated_layers(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    (residual, dtype, activation, keep), tf32 = settings, allows_tf32()
    first = project_gated(x, w_gate, w_up, activation, keep, tf32)
    return *project.without_gradient(first[0], w_down, None, residual, dtype, tf32), *first


gated_layers.outputs(gated_layers.body)


def _save_gated_layers(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, *weights = inputs[:4]
    _, rounded_down, hidden, rounded_gate, rounded_up, *slopes = output
    needs = ctx.needs_input_grad
    ctx.wanted = [Wanted(dtype) for dtype in map(dtype_if, needs[1:4], weights)]
    operands = map(operand, weights, (rounded_gate, rounded_up, rounded_down))
    ctx.save_for_backward(x if any(needs[1:3]) else None, hidden if needs[3] else None, *slopes, *operands)


@gated_layers.gradient(_save_gated_layers)
def _(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
    x, hidden, gate_slope, up_slope, w_gate, w_up, w_down = ctx.saved_tensors
    needs, grad_y, (gate, up, down) = ctx.needs_input_grad, to_dtype(grad, w_down.dtype), ctx.wanted
    if not any(needs[:3]):
        return None, None, None, layer_gradients(grad_y, hidden, None, down)[2], grad
    grad_gate, grad_up, of_down, _ = layer_gradients(grad_y, hidden, w_down, down, slopes=(gate_slope, up_slope))
    grad_x, _, of_gate, _ = layer_gradients(grad_gate, x, w_gate if needs[0] else None, gate)
    grad_x, _, of_up, _ = layer_gradients(grad_up, x, w_up if needs[0] else None, up, addend=grad_x)
    return grad_x, of_gate, of_up, of_down, grad


def _cast_input(op: str, x: Tensor) -> Tensor:
    if x.dim() == 0:
        raise shape_error(op, "x", x, "[..., features]")
    return to_dtype(x, matmul_dtype(x))


def _settings(op: str, x: Tensor, last_weight: Tensor, residual: MaybeTensor, activation: str) -> tuple[Any, ...]:
    check_choice(op, "activation", activation, ACTIVATIONS)
    dtype = output_dtype(op, x, last_weight.shape[0], residual, None)
    return None if residual is None else to_dtype(residual, dtype), dtype, activation, may_run_backward()


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: MaybeTensor,
    w2: Tensor,
    b2: MaybeTensor,
    *,
    activation: str = "gelu_tanh",
    residual: MaybeTensor = None,
) -> Tensor:
    """`linear(activation(linear(x, w1, b1)), w2, b2) + residual`."""
    check_floats("mlp", 3, x=x, w1=w1, w2=w2, b1=b1, b2=b2, residual=residual)
    x = _cast_input("mlp", x)
    check_layer("mlp", ("w1", "b1"), w1, b1, x.shape[-1], x.dtype)
    check_layer("mlp", ("w2", "b2"), w2, b2, w1.shape[0], x.dtype)
    return two_layers(x, w1, b1, w2, b2, *_settings("mlp", x, w2, residual, activation))[0]


def gated_mlp(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, activation: str = "silu", residual: MaybeTensor = None
) -> Tensor:
    """`linear(activation(linear(x, w_gate)) * linear(x, w_up), w_down) + residual`."""
    check_floats("gated_mlp", 4, x=x, w_gate=w_gate, w_up=w_up, w_down=w_down, residual=residual)
    x = _cast_input("gated_mlp", x)
    check_layer("gated_mlp", ("w_gate", ""), w_gate, None, x.shape[-1], x.dtype)
    check_layer("gated_mlp", ("w_up", ""), w_up, None, x.shape[-1], x.dtype)
    check_shape("gated_mlp", "w_up", w_up, w_gate.shape)
    check_layer("gated_mlp", ("w_down", ""), w_down, None, w_gate.shape[0], x.dtype)
    return gated_layers(x, w_gate, w_up, w_down, *_settings("gated_mlp", x, w_down, residual, activation))[0]
