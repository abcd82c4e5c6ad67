"""Two-layer MLPs."""

from typing import Any

from torch import Tensor

from fastops.ops.core.checks import check_choice, check_floats, check_layer, check_shape, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.layers import mlp as layer
from fastops.ops.matrix.linear import output_dtype


def _cast_input(op: str, x: Tensor) -> Tensor:
    if x.dim() == 0:
        raise shape_error(op, "x", x, "[..., features]")
    return to_dtype(x, matmul_dtype(x))


def _run(op: str, x: Tensor, residual: MaybeTensor, weights: Any, activation: str) -> Tensor:
    check_choice(op, "activation", activation, ACTIVATIONS)
    dtype = output_dtype(op, x.dtype, (*x.shape[:-1], weights.down.weight.shape[0]), residual, None)
    residual = None if residual is None else to_dtype(residual, dtype)
    return (layer.mlp if op == "mlp" else layer.gated_mlp)(x, residual, weights, layer.Options(activation, dtype))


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
    return _run("mlp", x, residual, layer.Weights(None, Parameters(w1, b1), Parameters(w2, b2)), activation)


def gated_mlp(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, activation: str = "silu", residual: MaybeTensor = None
) -> Tensor:
    """`linear(activation(linear(x, w_gate)) * linear(x, w_up), w_down) + residual`."""
    weights = layer.Weights(Parameters(w_gate), Parameters(w_up), Parameters(w_down))
    return gated_mlp_with_biases(x, weights, activation, residual)


def gated_mlp_with_biases(x: Tensor, weights: Any, activation: str, residual: MaybeTensor = None) -> Tensor:
    op, ((w_gate, b_gate), (w_up, b_up), (w_down, b_down)) = "gated_mlp", weights
    biases = {"b_gate": b_gate, "b_up": b_up, "b_down": b_down}
    check_floats(op, 4, x=x, w_gate=w_gate, w_up=w_up, w_down=w_down, residual=residual, **biases)
    x = _cast_input(op, x)
    check_layer(op, ("w_gate", "b_gate"), w_gate, b_gate, x.shape[-1], x.dtype)
    check_layer(op, ("w_up", "b_up"), w_up, b_up, x.shape[-1], x.dtype)
    check_shape(op, "w_up", w_up, w_gate.shape)
    check_layer(op, ("w_down", "b_down"), w_down, b_down, w_gate.shape[0], x.dtype)
    return _run(op, x, residual, weights, activation)
