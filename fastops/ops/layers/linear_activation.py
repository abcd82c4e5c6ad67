"""A linear layer with its activation in the epilogue."""

from typing import NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.elementwise.arithmetic import mul_op
from fastops.ops.layers import linear
from fastops.ops.layers.weight import fold, prepare, quantize
from fastops.ops.matrix.float8_kernels import float8_linear_activation
from fastops.ops.matrix.linear_kernels import linear_activation_forward


class Options(NamedTuple):
    activation: str


class Saved(NamedTuple):
    input: MaybeTensor
    linear: linear.Saved
    derivative: Tensor


def forward(
    x: Tensor, unused: MaybeTensor, parameters: Parameters, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Saved]:
    (weight,), settings = fold(x, prepare(parameters, x.dtype)), (options.activation, wanted is not None, allows_tf32())
    if weight.recipe:
        (weight,) = quantize(x, [weight], wanted)
        y, _, derivative = float8_linear_activation(*weight.float8_operands, x.dtype, weight.bias, *settings[:2], False)
    else:
        y, derivative = linear_activation_forward(x, weight.matrix, weight.bias, *settings, *weight.second_pair)
    return y, Saved(x if weight.keeps_input else None, linear.save(None, weight, wanted), derivative)


def backward(saved: Saved, grad: Tensor) -> linear.Gradients:
    return linear.backward(linear.with_input(saved.linear, saved.input), mul_op(grad, saved.derivative))


linear_activation = Layer("linear_activation", forward, backward, has_float8=True)
