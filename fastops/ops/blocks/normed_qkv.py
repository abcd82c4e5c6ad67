"""`rope(linear(norm(x)))` for queries, keys and values as one product, the start of Llama's layer.

Backward has the norm give its result again, which is cheaper than keeping it.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, Parameters, Wanted, wanted_after
from fastops.ops.core.recipes import recipe_of
from fastops.ops.layers import linear, linear_rope, norm, stacked_linear


class Weights(NamedTuple):
    norm: Parameters
    query: Parameters
    key: Parameters
    value: Parameters


class Options(NamedTuple):
    norm: norm.Options
    rope: linear_rope.Rope
    forked: bool  # A second output is an alias of x for the residual, whose gradient the norm's backward then adds.


class Saved(NamedTuple):
    norm: norm.Saved
    qkv: stacked_linear.Saved

    @property
    def input(self) -> Tensor:
        return self.norm.input


class Gradients(NamedTuple):
    input: MaybeTensor
    unused: None
    weights: Weights


def forward(
    x: Tensor, unused: MaybeTensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any]:
    (normed,), saved_norm, scale = norm.forward_for(
        recipe_of(weights.query), x, None, weights.norm, options.norm, wanted
    )
    flow = wanted_after(wanted, weights.norm, normed.dtype)
    y, saved_qkv = stacked_linear.forward(
        normed, weights[1:], options.rope, flow, keeps_input=not (flow and flow.input), scale=scale
    )
    return (y, x.detach()) if options.forked else (y,), Saved(saved_norm, saved_qkv)


def backward(saved: Saved, grad: MaybeTensor, grad_alias: MaybeTensor = None) -> Gradients:
    qkv = stacked_linear.backward(saved.qkv, grad, defer=True)
    normed = norm.backward(saved.norm, qkv.input, residual=grad_alias, with_output=linear.lack_input(qkv.weights))
    layers = stacked_linear.resolve(saved.qkv, qkv, normed.output)
    return Gradients(normed.input, None, Weights(normed.weights, *layers))


normed_qkv = Layer("normed_qkv", forward, backward, has_float8=True)
