"""A linear layer on [batch, length, width] with RoPE in its epilogue, for queries and keys, or for stacked QKV."""

from typing import NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.layers import linear
from fastops.ops.layers.weight import Weight, fold, prepare, quantize
from fastops.ops.matrix.float8_kernels import float8_linear, float8_linear_rope
from fastops.ops.matrix.linear_kernels import linear_forward, linear_rope_forward
from fastops.ops.rows.rope import rope_op


class Rope(NamedTuple):
    """The tables are [1 or batch, length, pairs]. Without them, the layer is plain."""

    cos: MaybeTensor = None
    sin: MaybeTensor = None
    heads: int = 0  # that are rotated, from the first
    head_size: int = 0
    interleaved: bool = False


class Saved(NamedTuple):
    linear: linear.Saved
    rope: Rope | None

    @property
    def input(self) -> MaybeTensor:
        return self.linear.input


def forward(
    x: Tensor, weight: Weight, rope: Rope, wanted: Wanted | None, *, keeps_input: bool = True, scale: MaybeTensor = None
) -> tuple[Tensor, Saved]:
    (weight,) = fold(x, weight)
    if weight.recipe:
        (weight,) = quantize(x, [weight], wanted, scale)
    saved, rest = linear.save(x if keeps_input else None, weight, wanted), (allows_tf32(), *weight.second_pair)
    if weight.recipe:
        if rope.cos is None:
            return float8_linear(*weight.float8_operands, x.dtype, 0, weight.bias, None), Saved(saved, None)
        return float8_linear_rope(*weight.float8_operands, x.dtype, weight.bias, *rope), Saved(saved, rope)
    if rope.cos is None:
        return linear_forward(x, weight.matrix, weight.bias, None, x.dtype, *rest), Saved(saved, None)
    return linear_rope_forward(x, weight.matrix, weight.bias, *rope, *rest), Saved(saved, rope)


def backward(saved: Saved, grad: MaybeTensor, *, defer: bool = False) -> linear.Gradients:
    if saved.rope is not None and grad is not None:
        cos, sin, heads, head_size, interleaved = saved.rope
        by_head = grad.view(*grad.shape[:2], grad.shape[2] // head_size, head_size)
        grad = rope_op(by_head, cos, sin, heads, interleaved, True).reshape(grad.shape)
    return linear.backward(saved.linear, grad, defer=defer)


def _forward(
    x: Tensor, unused: MaybeTensor, parameters: Parameters, rope: Rope, wanted: Wanted | None
) -> tuple[Tensor, Saved]:
    return forward(x, prepare(parameters, x.dtype), rope, wanted)


linear_rope = Layer("linear_rope", _forward, backward, has_float8=True)
