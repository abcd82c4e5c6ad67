"""`norm(residual + dropout(linear(x)))`, the end of either half of BERT's layer. The second output is the sum."""

from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, Parameters, Wanted
from fastops.ops.layers import dropout, linear, norm
from fastops.ops.layers.weight import prepare


class Weights(NamedTuple):
    linear: Parameters
    norm: Parameters


class Options(NamedTuple):
    dropout: dropout.Dropout
    norm: norm.Options


class Saved(NamedTuple):
    linear: linear.Saved
    dropout: dropout.Dropout | None
    norm: norm.Saved


class Gradients(NamedTuple):
    input: MaybeTensor
    residual: MaybeTensor
    weights: Weights


def forward(
    x: Tensor, residual: Tensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any]:
    weight = prepare(weights.linear, x.dtype)
    update, saved_linear = linear.forward(x, None, weight, x.dtype, wanted)
    update, saved_dropout = dropout.forward(update, options.dropout)
    flow = wanted and Wanted(wanted.addend, x.dtype if wanted.input or weight.training.is_trained else None)
    outputs, saved_norm = norm.forward(residual, update, weights.norm, options.norm, flow)
    return outputs, Saved(saved_linear, saved_dropout, saved_norm)


def backward(saved: Saved, grad: MaybeTensor, grad_sum: MaybeTensor) -> Gradients:
    normed = norm.backward(saved.norm, grad, grad_sum)
    layer = linear.backward(saved.linear, dropout.backward(saved.dropout, normed.update))
    return Gradients(layer.input, normed.input, Weights(layer.weights, normed.weights))


def _retrace(saved: Saved, weights: Weights, options: Options, wanted: Wanted) -> Saved:
    """The norm saved an output, which has its history."""
    x, dtype = saved.linear.input, saved.linear.dtype
    return (
        saved
        if x is None
        else saved._replace(linear=linear.forward(x, None, prepare(weights.linear, dtype), dtype, wanted)[1])
    )


post_norm = Layer("post_norm", forward, backward, retrace=_retrace, has_float8=True)
