"""`activation(batch_norm(x) + residual)`, with statistics that have been taken already."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted
from fastops.ops.image.batch_norm_kernels import (
    batch_norm_backward,
    batch_norm_forward,
    batch_norm_with_signs,
    can_keep_signs,
    in_order_of_signs,
)


class Options(NamedTuple):
    mean: Tensor
    variance: Tensor
    eps: float
    activation: str  # or "none"
    training: bool  # The statistics are those of x, and the gradient flows through them.


class Saved(NamedTuple):
    """Without a residual, backward finds the activation's derivative from x. With one, ReLU's is in the output."""

    output: MaybeTensor  # or its signs
    input: Tensor
    residual: MaybeTensor
    weight: MaybeTensor
    bias: MaybeTensor
    mean: Tensor
    variance: Tensor
    options: list[Any]  # the other three
    wanted: list[Any]


class Gradients(NamedTuple):
    input: MaybeTensor
    residual: MaybeTensor
    weights: Parameters


def forward(
    x: Tensor, residual: MaybeTensor, parameters: Parameters, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    (weight, bias), (mean, variance, eps, activation, training) = parameters, options
    if wanted is None:
        return batch_norm_forward(x, residual, weight, bias, *options), None
    needs_output = residual is not None and activation == "relu"
    if needs_output and can_keep_signs(x):
        y, output = batch_norm_with_signs(x, residual, weight, bias, mean, variance, eps)
    else:
        y = batch_norm_forward(x, residual, weight, bias, *options)
        output = y if needs_output else None
    asked = [wanted.input is not None, trained_dtype(weight), trained_dtype(bias)]
    kept = None if activation in ("none", "relu") else residual
    return y, Saved(output, x, kept, weight, bias, mean, variance, [eps, activation, training], asked)


def backward(saved: Saved, grad: MaybeTensor, other_grad: MaybeTensor = None) -> Gradients:
    """The kernel adds the gradients of two consumers as it reads them, which saves two passes."""
    if grad is None:
        if other_grad is None:
            return Gradients(None, None, FROZEN)
        grad, other_grad = other_grad, None
    output, x, *operands, options, wanted = saved
    if output is not None and output.dtype is torch.int32:
        x = in_order_of_signs(x)
    grad_x, grad_z, *grads = batch_norm_backward(grad, other_grad, output, x, *operands, *options, *wanted)
    return Gradients(grad_x, grad if grad_z is None else grad_z, Parameters(*grads))


batch_norm = Layer("batch_norm", forward, backward, retrace=None)
