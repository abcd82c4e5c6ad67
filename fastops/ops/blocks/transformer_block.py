"""A pre-norm transformer block. It takes the stream and the last block's update, and gives the same for the next.

Beyond its layers, it casts all the weights in one launch. Unless its input is small, it also forms the attention's two
weight gradients together, and keeps no copy of what the first norm gave.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import Layer, NoParameters, Parameters, Wanted, wanted_after
from fastops.ops.elementwise.fork import add_gradients
from fastops.ops.layers import attention, dropout, linear, linear_rope, mlp, norm
from fastops.ops.layers.weight import any_trained, prepare_all

# Up to this many elements the norm's result is kept after all. A layer's two gradients then share a launch, and the
# host's time counts for more than the memory.
SMALL_INPUT = 2**17


class Weights(NamedTuple):
    first_norm: Parameters
    second_norm: Parameters
    scores: Parameters  # Its weight is the scores' bias, if there is one.
    qkv: Parameters
    out: Parameters
    gate: Parameters | None
    up: Parameters
    down: Parameters


class Options(NamedTuple):
    first_norm: norm.Options
    rope: linear_rope.Rope
    attention: attention.Options
    first_dropout: dropout.Dropout
    second_norm: norm.Options
    mlp: mlp.Options
    second_dropout: dropout.Dropout


class Saved(NamedTuple):
    first_norm: norm.Saved
    qkv: linear_rope.Saved
    attention: attention.Saved
    out: linear.Saved
    first_dropout: dropout.Dropout | None
    second_norm: norm.Saved
    mlp: mlp.Saved
    second_dropout: dropout.Dropout | None

    @property
    def input(self) -> Tensor:
        return self.first_norm.input


class Gradients(NamedTuple):
    input: MaybeTensor
    update: MaybeTensor
    weights: Weights


def forward(
    x: Tensor, update: MaybeTensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any]:
    """With an update, `x + update` is a third output, so that a second derivative can start from it."""
    dtype, bias = options.mlp.dtype, weights.scores.weight
    w_qkv, w_out, *w_mlp = prepare_all(weights[3:], dtype)

    (normed, *summed), first_norm, scale = norm.forward_for(
        w_qkv.recipe, x, update, weights.first_norm, options.first_norm, wanted
    )
    stream, flow = summed[0] if summed else x, wanted_after(wanted, weights.first_norm, dtype)
    keeps_normed = not (flow and flow.input) or (not is_compiling() and x.numel() <= SMALL_INPUT)
    packed, qkv = linear_rope.forward(normed, w_qkv, options.rope, flow, keeps_input=keeps_normed, scale=scale)
    flow = wanted_after(flow, weights.qkv, dtype)
    with_bias = flow and Wanted(flow.input, trained_dtype(bias))
    (mixed, _), attended = attention.forward(packed, bias, NoParameters(), options.attention, with_bias)
    flow = wanted_after(flow, weights.scores, dtype)
    update, out = linear.forward(mixed, None, w_out, dtype, flow)
    update, first_dropout = dropout.forward(update, options.first_dropout)

    flow = wanted and Wanted(stream.dtype if any(wanted) else None, wanted_after(flow, weights.out, dtype).input)
    (normed, stream), second_norm, scale = norm.forward_for(
        w_mlp[1].recipe, stream, update, weights.second_norm, options.second_norm, flow
    )
    flow, is_read = wanted_after(flow, weights.second_norm, dtype), any_trained(w_mlp[:2])
    update, fed = mlp.forward(normed, None, w_mlp, options.mlp, flow, keeps_input=is_read, scale=scale)
    update, second_dropout = dropout.forward(update, options.second_dropout)
    saved = wanted and Saved(first_norm, qkv, attended, out, first_dropout, second_norm, fed, second_dropout)
    return (stream, update, *summed), saved


def backward(saved: Saved, grad_stream: MaybeTensor, grad: MaybeTensor, grad_summed: MaybeTensor = None) -> Gradients:
    fed = mlp.backward(saved.mlp, dropout.backward(saved.second_dropout, grad))
    second = norm.backward(saved.second_norm, fed.input, residual=grad_stream)

    defer = saved.qkv.input is None
    out = linear.backward(saved.out, dropout.backward(saved.first_dropout, second.update), defer=defer)
    attended = attention.backward(saved.attention, out.input)
    qkv = linear_rope.backward(saved.qkv, attended.input, defer=defer)
    residual = add_gradients(second.input, grad_summed)
    first = norm.backward(saved.first_norm, qkv.input, residual, with_output=linear.lack_input(qkv.weights))
    layers: Any = (*linear.resolve_pair(qkv.weights, first.output, out.weights), *fed.weights)
    weights = Weights(first.weights, second.weights, Parameters(attended.bias), *layers)
    return Gradients(first.input, first.update, weights)


transformer_block = Layer("transformer_block", forward, backward, has_float8=True)
