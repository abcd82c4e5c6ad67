"""A convolution in two or three dimensions. On request its second output is the moments for a batch norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted
from fastops.ops.core.paths import SM90, best_path
from fastops.ops.core.torch_internals import allows_tf32_in_convolution
from fastops.ops.image.conv_kernels import conv_backward, conv_forward
from fastops.ops.matrix.linear_kernels import linear_backward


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


def _is_a_wide_linear_layer(saved: Saved) -> bool:
    """Its two gradients are then quicker on the GEMM, which has more shapes of tile and runs them side by side."""
    x, weight, _, (stride, padding, _, groups, channels_last, transposed), _ = saved
    if weight.shape[2:] != (1, 1) or x.itemsize != 2 or not channels_last or transposed or groups != 1:
        return False
    is_wide = min(weight.shape[:2]) >= 64 and max(weight.shape[:2]) >= 256
    return is_wide and max(stride) == 1 and not any(padding) and best_path(x.device) == SM90


def _linear_backward(saved: Saved, grad: Tensor) -> Gradients:
    x, weight, cast_weight, _, (wants_x, wants_weight, bias_dtype) = saved
    matrix = (weight if cast_weight is None else cast_weight).flatten(1) if wants_x else None
    dtype = weight.dtype if weight.dtype is x.dtype else torch.float32
    wgrad = (x.permute(0, 2, 3, 1), dtype) if wants_weight else (None, None)
    grad_x, _, grad_weight, grad_bias = linear_backward(
        grad.permute(0, 2, 3, 1), *wgrad, bias_dtype, matrix, None, None, None, False
    )
    if wants_weight:  # With the weight's strides for its sides of 1, which DDP compares too.
        strides = (weight.shape[1], 1, *weight.stride()[2:])
        grad_weight = to_dtype(grad_weight, weight.dtype).as_strided(weight.shape, strides)
    return Gradients(grad_x.permute(0, 3, 1, 2) if wants_x else None, None, Parameters(grad_weight, grad_bias))


def backward(saved: Saved, grad: MaybeTensor, grad_moments: None = None) -> Gradients:
    if grad is None:
        return Gradients(None, None, FROZEN)
    x, weight, cast_weight, options, wanted = saved
    if _is_a_wide_linear_layer(saved) and not torch.is_grad_enabled():
        return _linear_backward(saved, to_dtype(grad, x.dtype))
    grad_x, *grads = conv_backward(to_dtype(grad, x.dtype), x, weight, cast_weight, *wanted, *options, _is_tf32(x))
    return Gradients(grad_x, None, Parameters(*grads))


convolution = Layer("convolution", forward, backward, retrace=None, differentiable=1)
