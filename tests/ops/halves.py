"""The two halves of Llama's layer, as functions of tensors."""

from fastops.ops.blocks import normed_mlp, normed_qkv
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.layers import norm
from fastops.ops.layers.linear_rope import Rope

EPS = 1e-5


def _norm(x):
    return norm.Options(False, EPS, "llama", matmul_dtype(x))


def first_half(x, norm_weight, layers, rope=()):
    """The stacked projections, and the stream."""
    weights = normed_qkv.Weights(Parameters(norm_weight), *[Parameters(*layer) for layer in layers])
    return normed_qkv.normed_qkv(x, None, weights, normed_qkv.Options(_norm(x), Rope(*rope), True))


def second_half(x, norm_weight, layers):
    weights = normed_mlp.Weights(Parameters(norm_weight), *[Parameters(*layer) for layer in layers])
    return normed_mlp.normed_mlp(x, None, weights, normed_mlp.Options(_norm(x), "silu"))
