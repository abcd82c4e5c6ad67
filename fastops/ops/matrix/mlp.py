"""Two-layer MLPs."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_floats, check_layer, check_shape, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype
from fastops.ops.core.layer import Layer, Parameters
from fastops.ops.core.memo import by_signature
from fastops.ops.core.recipes import checked_recipe, in_recipe
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.layers import mlp as layer
from fastops.ops.matrix.linear import output_dtype

_NAMES = {
    "mlp": (("w1", "b1"), ("w2", "b2")),
    "gated_mlp": (("w_gate", "b_gate"), ("w_up", "b_up"), ("w_down", "b_down")),
}


@by_signature
def check_mlp(op: str, x: Tensor, residual: MaybeTensor, activation: str, *layers: Any) -> tuple[torch.dtype, ...]:
    """Gives the dtypes of the products and of the result."""
    named = list(zip(_NAMES[op], layers, strict=True))
    weights, biases = ({names[side]: pair[side] for names, pair in named} for side in (0, 1))
    check_floats(op, 1 + len(weights), x=x, **weights, **biases, residual=residual)
    if x.dim() == 0:
        raise shape_error(op, "x", x, "[..., features]")
    dtype, first, (names, down) = matmul_dtype(x), layers[0].weight, named.pop()
    for own_names, (weight, bias) in named:
        check_layer(op, own_names, weight, bias, x.shape[-1], dtype)
        check_shape(op, own_names[0], weight, first.shape)
    check_layer(op, names, down.weight, down.bias, first.shape[0], dtype)
    check_choice(op, "activation", activation, ACTIVATIONS)
    return dtype, output_dtype(op, dtype, (*x.shape[:-1], down.weight.shape[0]), residual, None)


def _run(node: Layer, x: Tensor, residual: MaybeTensor, weights: Any, activation: str) -> Tensor:
    x_dtype, dtype = check_mlp(node.name, x, residual, activation, *weights[weights.gate is None :])
    residual = None if residual is None else to_dtype(residual, dtype)
    return node(x, residual, weights, layer.Options(activation, dtype), x_dtype)


def _weights(op: str, float8: Any, *layers: Parameters | None) -> layer.Weights:
    recipe = None if float8 is False else checked_recipe(op, float8)
    return layer.Weights(*[in_recipe(each, recipe) for each in layers] if recipe else layers)  # type: ignore[arg-type]


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: MaybeTensor,
    w2: Tensor,
    b2: MaybeTensor,
    *,
    activation: str = "gelu_tanh",
    residual: MaybeTensor = None,
    float8: bool | str | None = False,
) -> Tensor:
    """`linear(activation(linear(x, w1, b1)), w2, b2) + residual`."""
    return mlp_of(x, _weights("mlp", float8, None, Parameters(w1, b1), Parameters(w2, b2)), activation, residual)


def gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    residual: MaybeTensor = None,
    float8: bool | str | None = False,
) -> Tensor:
    """`linear(activation(linear(x, w_gate)) * linear(x, w_up), w_down) + residual`."""
    weights = _weights("gated_mlp", float8, Parameters(w_gate), Parameters(w_up), Parameters(w_down))
    return gated_mlp_with_biases(x, weights, activation, residual)


def gated_mlp_with_biases(x: Tensor, weights: Any, activation: str, residual: MaybeTensor = None) -> Tensor:
    return _run(layer.gated_mlp, x, residual, weights, activation)


def mlp_of(x: Tensor, weights: Any, activation: str, residual: MaybeTensor = None) -> Tensor:
    """Gated or not, on layers that may each have a recipe."""
    return _run(layer.mlp if weights.gate is None else layer.gated_mlp, x, residual, weights, activation)
