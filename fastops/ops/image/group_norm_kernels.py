"""The kernels behind group norm. Their statistics are [batch, channels]: each channel has those of its group."""

import math
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.channel_order import empty_in_order, has_channels_last
from fastops.ops.core.dtypes import MaybeTensor, accumulator, widen
from fastops.ops.core.layout import maybe_empty
from fastops.ops.core.registry import kernel
from fastops.ops.elementwise.activation import ACTIVATIONS

_LAYER = "Tensor x, Tensor? weight, Tensor? bias"
_OPTIONS = "SymInt groups, float eps, str activation"


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return widen(x).reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _group_mean(x: Tensor) -> Tensor:
    return x.sum((2, 3), keepdim=True) / max(x.shape[2] * x.shape[3], 1)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """A second pass corrects the mean, so that a constant's is exact."""
    mean = _group_mean(x)
    mean = mean + _group_mean(x - mean)
    return mean, _group_mean((x - mean).square())


def _affine(normed: Tensor, weight: MaybeTensor, bias: MaybeTensor = None) -> Tensor:
    shape = (*normed.shape[1:3], 1)
    z = normed if weight is None else normed * weight.reshape(shape)
    return z if bias is None else z + bias.reshape(shape)


@kernel("batch_norm", f"({_LAYER}, {_OPTIONS}, ScalarType dtype) -> (Tensor y, Tensor mean, Tensor variance)")
def group_norm_forward(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *options: Any) -> tuple[Tensor, ...]:
    groups, eps, activation, _ = options
    values = _in_groups(x, groups)
    mean, variance = _moments(values)
    z = _affine((values - mean) * torch.rsqrt(variance + eps), weight, bias)
    y = z if activation == "none" else ACTIVATIONS[activation](z)[0]
    return y.reshape(x.shape), *[each.expand(-1, -1, z.shape[2], 1).flatten(1) for each in (mean, variance)]


@group_norm_forward.outputs
def _(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    statistics = [x.new_empty(x.shape[:2], dtype=accumulator(x.dtype)) for _ in range(2)]
    return empty_in_order(x, x.shape, has_channels_last(x), rest[-1]), *statistics


@kernel(
    "batch_norm",
    f"(Tensor grad_y, {_LAYER}, Tensor mean, Tensor variance, {_OPTIONS}, bool needs_input, ScalarType? weight_dtype,"
    " ScalarType? bias_dtype) -> (Tensor? grad_x, Tensor? grad_weight, Tensor? grad_bias)",
)
def group_norm_backward(grad_y: Tensor, x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *rest: Any) -> Any:
    """It takes the statistics again, since a second derivative flows through them."""
    groups, eps, activation = rest[2:5]
    values, g = _in_groups(x, groups), _in_groups(grad_y, groups)
    mean, variance = _moments(values)
    rstd = torch.rsqrt(variance + eps)
    normed = (values - mean) * rstd
    if activation != "none":
        derivative = ACTIVATIONS[activation](_affine(normed, weight, bias))[1]
        g = torch.where(derivative == 0, 0, g * derivative)
    grad_normed = _affine(g, weight)
    grad_x = (grad_normed - _group_mean(grad_normed) - normed * _group_mean(grad_normed * normed)) * rstd
    return grad_x.reshape(x.shape), (g * normed).sum((0, 3)).reshape(-1), g.sum((0, 3)).reshape(-1)


@group_norm_backward.outputs
def _(grad_y: Tensor, x: Tensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    needs_input, *dtypes = rest[-3:]
    grad_x = empty_in_order(x, x.shape, has_channels_last(x)) if needs_input else None
    return grad_x, *[maybe_empty(x, x.shape[1:2], dtype) for dtype in dtypes]
