"""`rope(linear(norm(x)))` for queries, keys and values as one product, the start of Llama's layer.

Backward has the norm give its result again, and stacks the weights again, which is cheaper than keeping either.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, Parameters, Wanted, wanted_after
from fastops.ops.layers import linear, linear_rope, norm
from fastops.ops.layers.weight import stack, stacked_matrix, unstack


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
    qkv: linear_rope.Saved
    matrices: tuple[Tensor, ...] | None  # for the gradient of the norm's result
    sizes: list[int]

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
    (normed,), saved_norm = norm.forward(x, None, weights.norm, options.norm, wanted)
    flows = wanted is not None and wanted_after(wanted, weights.norm, normed.dtype).input is not None
    stacked = stack(weights[1:], normed.dtype)
    y, saved_qkv = linear_rope.forward(normed, stacked, options.rope, wanted and Wanted(None), keeps_input=not flows)
    matrices: Any = tuple([layer.weight for layer in weights[1:]])
    saved = Saved(saved_norm, saved_qkv, matrices if flows else None, [matrix.shape[0] for matrix in matrices])
    return (y, x.detach()) if options.forked else (y,), saved


def backward(saved: Saved, grad: MaybeTensor, grad_alias: MaybeTensor = None) -> Gradients:
    layer, rope = saved.qkv
    if saved.matrices is not None and grad is not None:
        layer = layer._replace(matrix=stacked_matrix(saved.matrices, layer.dtype))
    qkv = linear_rope.backward(linear_rope.Saved(layer, rope), grad, defer=True)
    normed = norm.backward(saved.norm, qkv.input, residual=grad_alias, with_output=linear.lack_input(qkv.weights))
    layers = unstack(linear.resolve(qkv.weights, normed.output), saved.sizes)
    return Gradients(normed.input, None, Weights(normed.weights, *layers))


normed_qkv = Layer("normed_qkv", forward, backward)
