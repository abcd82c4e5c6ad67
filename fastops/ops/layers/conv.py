"""A convolution in two or three dimensions. On request its second output is the moments for a batch norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32_in_convolution
from fastops.ops.image.conv_kernels import conv_backward, conv_forward


class Options(NamedTuple):
    with_moments: bool
    stride: list[int]
    padding: list[int]  # left, right, top, bottom, front, back
    dilation: list[int]
    groups: int
    channels_last: bool
    transposed: bool = False


class Saved(NamedTuple):
    input: Tensor
    weight: Tensor
    cast_weight: MaybeTensor
    options: list[Any]  # but the first
    wanted: list[Any]


class Gradients(NamedTuple):
    input: MaybeTensor
    unused: None
    weights: Parameters


def _is_tf32(x: Tensor) -> bool:
    return x.dtype is torch.float32 and allows_tf32_in_convolution()


def forward(
    x: Tensor, unused: MaybeTensor, parameters: Parameters, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any]:
    weight: Any = parameters.weight
    y, cast_weight, moments = conv_forward(x, *parameters, *options, _is_tf32(x))
    outputs = (y,) if moments is None else (y, moments)
    if wanted is None:
        return outputs, None
    asked = [wanted.input is not None, weight.requires_grad, trained_dtype(parameters.bias)]
    return outputs, Saved(x, weight, cast_weight, list(options[1:]), asked)


def backward(saved: Saved, grad: MaybeTensor, grad_moments: None = None) -> Gradients:
    if grad is None:
        return Gradients(None, None, FROZEN)
    x, weight, cast_weight, options, wanted = saved
    grad_x, *grads = conv_backward(to_dtype(grad, x.dtype), x, weight, cast_weight, *wanted, *options, _is_tf32(x))
    return Gradients(grad_x, None, Parameters(*grads))


convolution = Layer("convolution", forward, backward, retrace=None, differentiable=1)
