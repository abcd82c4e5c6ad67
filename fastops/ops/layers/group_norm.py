"""`activation(group_norm(x))`"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted
from fastops.ops.image.group_norm_kernels import group_norm_backward, group_norm_forward


class Options(NamedTuple):
    groups: int
    eps: float
    activation: str  # or "none"
    dtype: torch.dtype  # of the result


class Saved(NamedTuple):
    input: Tensor
    weight: MaybeTensor
    bias: MaybeTensor
    mean: Tensor
    variance: Tensor
    settings: list[Any]  # the first three options, and the gradients that are wanted


class Gradients(NamedTuple):
    input: MaybeTensor
    unused: None
    weights: Parameters


def forward(
    x: Tensor, unused: MaybeTensor, parameters: Parameters, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    y, mean, variance = group_norm_forward(x, *parameters, *options)
    if wanted is None:
        return y, None
    return y, Saved(
        x, *parameters, mean, variance, [*options[:3], wanted.input is not None, *map(trained_dtype, parameters)]
    )


def backward(saved: Saved, grad: MaybeTensor) -> Gradients:
    if grad is None:
        return Gradients(None, None, FROZEN)
    grad_x, *grads = group_norm_backward(grad, *saved[:-1], *saved.settings)
    return Gradients(grad_x, None, Parameters(*grads))


group_norm = Layer("group_norm", forward, backward, retrace=None)
