"""`residual + scale * mlp(norm(conv(x)))`, with the norm and the MLP over the channels of each pixel.

The result and the residual have their channels last. The scale goes into the last weight, which leaves the product's
epilogue to add the residual.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted, wanted_after
from fastops.ops.elementwise.arithmetic import add_op, mul_op
from fastops.ops.layers import conv, mlp, norm
from fastops.ops.layers.weight import Training, Weight, prepare_all
from fastops.ops.rows.reduce import sum_op

_TO_ROWS, _TO_IMAGES = (0, 2, 3, 1), (0, 3, 1, 2)


class Weights(NamedTuple):
    conv: Parameters
    norm: Parameters
    up: Parameters
    down: Parameters
    scale: Parameters | None  # in the dtype of `down`


class Options(NamedTuple):
    conv: conv.Options
    norm: norm.Options
    mlp: mlp.Options


class Saved(NamedTuple):
    conv: conv.Saved
    norm: norm.Saved
    mlp: mlp.Saved
    down: Parameters | None
    scale: MaybeTensor

    @property
    def input(self) -> Tensor:
        return self.conv.input


class Gradients(NamedTuple):
    input: MaybeTensor
    residual: MaybeTensor
    weights: Weights


def _with_scale(weights: Any, dtype: torch.dtype) -> list[Weight]:
    (weight, bias), scale = weights.down, weights.scale.weight
    scaled = Parameters(mul_op(weight, scale.unsqueeze(1)), None if bias is None else mul_op(bias, scale))
    up, down = prepare_all((weights.up, scaled), dtype)
    trained = [None if each is None else trained_dtype(scale) or trained_dtype(each) for each in weights.down]
    return [up, down._replace(training=Training(trained[0], trained[1], dtype))]


def _through_scale(scaled: Any, down: Any, scale: Tensor) -> tuple[Parameters, Parameters]:
    """From the gradients of the scaled layer, those of the layer and of the scale."""
    grad_weight = mul_op(scaled.weight, scale.unsqueeze(1)) if down.weight.requires_grad else None
    grad_bias, grad_scale = mul_op(scaled.bias, scale) if trained_dtype(down.bias) else None, None
    if scale.requires_grad:
        grad_scale = sum_op(mul_op(scaled.weight, down.weight), 0b10, 1, scale.dtype).view(-1)
        grad_scale = grad_scale if down.bias is None else add_op(grad_scale, mul_op(scaled.bias, down.bias))
    return Parameters(grad_weight, grad_bias), Parameters(grad_scale)


def forward(
    x: Tensor, residual: MaybeTensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    flow, scale = wanted and Wanted(wanted.input), weights.scale and weights.scale.weight
    (z,), saved_conv = conv.forward(x, None, weights.conv, options.conv, flow)
    flow = wanted_after(flow, weights.conv, x.dtype)
    (rows,), saved_norm = norm.forward(z.permute(_TO_ROWS), None, weights.norm, options.norm, flow)
    layers = prepare_all((weights.up, weights.down), x.dtype) if scale is None else _with_scale(weights, x.dtype)
    y, saved_mlp = mlp.forward(rows, residual, [None, *layers], options.mlp, wanted_after(flow, weights.norm, x.dtype))
    return y, Saved(saved_conv, saved_norm, saved_mlp, None if scale is None else weights.down, scale)


def backward(saved: Saved, grad: Tensor) -> Gradients:
    fed = mlp.backward(saved.mlp, grad)
    normed = norm.backward(saved.norm, fed.input)
    filtered = conv.backward(saved.conv, None if normed.input is None else normed.input.permute(_TO_IMAGES))
    last = (
        (fed.weights.down, FROZEN) if saved.scale is None else _through_scale(fed.weights.down, saved.down, saved.scale)
    )
    return Gradients(filtered.input, grad, Weights(filtered.weights, normed.weights, fed.weights.up, *last))


convnext_block = Layer("convnext_block", forward, backward)
