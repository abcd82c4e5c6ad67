"""`x + mlp(norm(x))`, the second half of Llama's layer.

The norm's backward gives its result again, so that is not kept. Both sums on the residual stream, forward and backward,
ride on kernels that run anyway.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, Parameters, Wanted, wanted_after
from fastops.ops.core.recipes import recipe_of
from fastops.ops.layers import linear, mlp, norm
from fastops.ops.layers.weight import prepare_all


class Weights(NamedTuple):
    norm: Parameters
    gate: Parameters | None
    up: Parameters
    down: Parameters


class Options(NamedTuple):
    norm: norm.Options
    activation: str


class Saved(NamedTuple):
    norm: norm.Saved
    mlp: mlp.Saved

    @property
    def input(self) -> Tensor:
        return self.norm.input


class Gradients(NamedTuple):
    input: MaybeTensor
    unused: None
    weights: Weights


def forward(
    x: Tensor, unused: MaybeTensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    (normed,), saved_norm, scale = norm.forward_for(recipe_of(weights.up), x, None, weights.norm, options.norm, wanted)
    flow, settings = wanted_after(wanted, weights.norm, normed.dtype), mlp.Options(options.activation, x.dtype)
    layers = prepare_all(weights[1:], normed.dtype)
    y, saved_mlp = mlp.forward(normed, x, layers, settings, flow, keeps_input=not (flow and flow.input), scale=scale)
    return y, Saved(saved_norm, saved_mlp)


def backward(saved: Saved, grad: Tensor) -> Gradients:
    fed = mlp.backward(saved.mlp, grad)
    normed = norm.backward(saved.norm, fed.input, residual=grad, with_output=linear.lack_input(*fed.weights))
    layers = [linear.resolve(each, normed.output) for each in fed.weights]
    return Gradients(normed.input, None, Weights(normed.weights, *layers))


normed_mlp = Layer("normed_mlp", forward, backward, has_float8=True)
