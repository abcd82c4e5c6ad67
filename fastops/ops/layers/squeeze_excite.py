"""Squeeze-and-excitation: `x * gate(mlp(the mean of each channel))`, where the MLP's weights are 1 x 1 filters.

The MLP has one row for each image, so it runs in its weights' dtype, and spares the casts.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted
from fastops.ops.elementwise.activation import activation, activation_backward
from fastops.ops.elementwise.arithmetic import add_op, mul_op
from fastops.ops.layers import mlp
from fastops.ops.layers.weight import Training, Weight
from fastops.ops.rows.reduce import sum_op

_PIXELS = 0b1100  # the dimensions


class Weights(NamedTuple):
    reduce: Parameters
    expand: Parameters


class Options(NamedTuple):
    activation: str
    gate: str


class Saved(NamedTuple):
    input: Tensor
    logits: Tensor
    scales: MaybeTensor  # for the input's gradient
    mlp: mlp.Saved
    gate: str


class Gradients(NamedTuple):
    input: MaybeTensor
    unused: None
    weights: Weights


def _as_matrix(filters: Any) -> Weight:
    weight, bias = filters
    return Weight(weight.flatten(1), bias, Training(trained_dtype(weight), trained_dtype(bias), weight.dtype))


def _as_filters(layer: Parameters) -> Parameters:
    return layer if layer.weight is None else Parameters(layer.weight.view(*layer.weight.shape, 1, 1), layer.bias)


def forward(
    x: Tensor, unused: MaybeTensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    reduce, expand = map(_as_matrix, weights)
    (images, channels, height, width), dtype = x.shape, reduce.matrix.dtype
    means = sum_op(x, _PIXELS, height * width, dtype).view(images, channels)
    flow = wanted and Wanted(wanted.input and dtype)
    logits, saved_mlp = mlp.forward(means, None, (None, reduce, expand), mlp.Options(options.activation, dtype), flow)
    logits = logits.view(images, channels, 1, 1)
    scales = to_dtype(activation(logits, None, options.gate, 0.0, 0.0), x.dtype)
    return mul_op(x, scales), wanted and Saved(x, logits, scales if wanted.input else None, saved_mlp, options.gate)


def backward(saved: Saved, grad: MaybeTensor) -> Gradients:
    if grad is None:
        return Gradients(None, None, Weights(FROZEN, FROZEN))
    x, logits, scales, saved_mlp, gate = saved
    grad_scales = sum_op(mul_op(grad, x), _PIXELS, 1, logits.dtype)
    grad_logits = activation_backward(grad_scales, logits, None, gate, 0.0, 0.0)
    fed = mlp.backward(saved_mlp, grad_logits.view(logits.shape[:2]))
    grad_x = None
    if scales is not None:
        through_means = sum_op(fed.input.view(logits.shape), 0, x.shape[2] * x.shape[3], x.dtype)
        grad_x = add_op(mul_op(grad, scales), through_means)
    return Gradients(grad_x, None, Weights(_as_filters(fed.weights.up), _as_filters(fed.weights.down)))


squeeze_excite = Layer("squeeze_excite", forward, backward)
