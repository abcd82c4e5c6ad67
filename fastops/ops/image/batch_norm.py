"""Batch norm, with an optional residual and activation after it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.channel_order import has_channels_last
from fastops.ops.core.checks import (
    check_choice,
    check_constant,
    check_floats,
    check_mixable,
    check_shape,
    complaint,
    shape_error,
)
from fastops.ops.core.copy import contiguous, to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Parameters
from fastops.ops.core.layout import in_memory_order
from fastops.ops.core.memo import by_signature
from fastops.ops.core.torch_internals import batch_norm_keeps_strides
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.image.batch_norm_kernels import batch_statistics, values_per_channel
from fastops.ops.layers import batch_norm as layer

_OP = "batch_norm"


@by_signature
def check_batch_norm(
    x: Tensor, residual: MaybeTensor, training: bool, eps: float, activation: str | None, *tensors: MaybeTensor
) -> None:
    per_channel = dict(zip(("running_mean", "running_var", "weight", "bias"), tensors, strict=True))
    check_floats(_OP, input=x, residual=residual, **per_channel)
    if x.dim() < 2:
        raise shape_error(_OP, "input", x, "[batch, channels, ...]")
    if training and values_per_channel(x) == 1:
        raise shape_error(_OP, "input", x, "more than one value for each channel, in training")
    if not (eps > 0 if training else eps >= 0):
        raise ValueError(complaint(_OP, "eps", eps, "a positive number" if training else "at least 0"))
    channels, dtype = x.shape[1:2], x.dtype
    for name, tensor in per_channel.items():
        if tensor is not None and (tensor.shape != channels or tensor.dtype != dtype):
            check_shape(_OP, name, tensor, channels)
            check_mixable(_OP, f"the dtype of {name}", tensor.dtype, dtype)
    if residual is not None:
        check_shape(_OP, "residual", residual, x.shape)
        check_mixable(_OP, "the dtype of residual", residual.dtype, dtype)
    if activation is not None:
        check_choice(_OP, "activation", activation, ACTIVATIONS)
    missing = [name for name in ("running_mean", "running_var") if per_channel[name] is None]
    if len(missing) == 1 or (missing and not training):
        accepted = "a tensor; only training may go without both running statistics"
        raise ValueError(complaint(_OP, missing[0], None, accepted))


def batch_norm_with_moments(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    residual: Tensor | None,
    activation: str | None,
    moments: Tensor | None = None,
    batches: Tensor | None = None,
) -> Tensor:
    """`moments` are those of `conv2d_with_moments`. `batches` counts the calls, and makes a momentum of None mean a
    cumulative average.
    """
    check_batch_norm(x, residual, training, eps, activation, running_mean, running_var, weight, bias)
    check_constant(_OP, "running_mean", running_mean)
    check_constant(_OP, "running_var", running_var)
    if residual is not None and residual.dtype != x.dtype:
        x, residual = to_dtype(x, torch.float32), to_dtype(residual, torch.float32)

    mean: Any = running_mean
    variance: Any = running_var
    if training:
        if momentum is None and batches is None:
            raise TypeError(complaint(_OP, "momentum", None, "a number"))
        mean, variance = batch_statistics(x.detach(), moments, running_mean, running_var, batches, momentum)
    options = layer.Options(mean, variance, eps, activation or "none", training)
    return layer.batch_norm(x, residual, Parameters(weight, bias), options)


def with_strides_of_torch(
    run: Callable[[Tensor, MaybeTensor], Tensor], x: Tensor, residual: MaybeTensor, *parameters: MaybeTensor
) -> Tensor:
    """Our result is contiguous or channels-last, as is torch's on the CPU and from cuDNN. torch's own CUDA kernel keeps
    any order of dimensions. `parameters` are the weight and the bias.
    """
    is_usual = not isinstance(x, Tensor) or not x.is_cuda or x.is_contiguous() or has_channels_last(x)
    if is_usual or torch.compiler.is_compiling() or not batch_norm_keeps_strides(x, *parameters):
        return run(x, residual)
    if x.dim() == 3 and has_channels_last(x.unsqueeze(2)) and (residual is None or residual.shape == x.shape):
        return run(x.unsqueeze(2), None if residual is None else residual.unsqueeze(2)).squeeze(2)
    return in_memory_order(lambda _, y: contiguous(y), x, run(x, residual))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`; with the options, `activation(batch_norm(input, ...) + residual)`.

    `activation` is "relu", "relu2", "gelu", "gelu_tanh" or "silu".
    """

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        per_channel = (running_mean, running_var, weight, bias)
        return batch_norm_with_moments(x, *per_channel, training, momentum, eps, residual, activation)

    return with_strides_of_torch(run, input, residual, weight, bias)
