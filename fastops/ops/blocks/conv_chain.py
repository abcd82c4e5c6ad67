"""Convolutions in a row, each with its batch norm and activation, as one node of autograd, for eager training.

It runs the kernels that the layers would. In a ResNet those are so short that calling them layer by layer would take
the host longer than it takes the GPU to run them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import checked_gradients
from fastops.ops.image.batch_norm import check_batch_norm
from fastops.ops.image.batch_norm_kernels import (
    batch_normalize,
    batch_normalize_backward,
    batch_normalize_with_signs,
    batch_statistics,
    can_keep_signs,
    in_order_of_signs,
)
from fastops.ops.image.conv import remembered_options, takes_moments
from fastops.ops.image.conv_kernels import convolve, convolve_backward

_SAVED_PER_LINK = 8


class Link(NamedTuple):
    """All of one convolution and its norm but the parameters."""

    geometry: tuple[Any, Any, Any, int]  # stride, padding, dilation and groups
    running: tuple[Tensor, Tensor, Tensor]  # mean, variance and the count of batches
    momentum: float | None
    eps: float
    activation: str


class FastopsConvChain(torch.autograd.Function):
    """The parameters are the filters, the gain and the bias of each link, and all need gradients. The residual goes
    before the last activation, which is then ReLU or none. If `forked`, the result comes as two aliases.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: MaybeTensor, links: list[Link], forked: bool, *parameters: Tensor
    ) -> Any:
        saved: list[Tensor] = []
        ctx.settings = []
        for index, (geometry, running, momentum, eps, activation) in enumerate(links):
            filters, gain, bias = parameters[3 * index : 3 * index + 3]
            options = remembered_options(x, filters, geometry)
            z, rounded, moments = convolve.without_gradient(
                x, filters, None, takes_moments(filters, geometry[3]), *options
            )
            addend = residual if index == len(links) - 1 else None
            shape = z.shape
            if shape[1:2] != gain.shape or z.numel() == shape[1] or (addend is not None and addend.shape != shape):
                check_batch_norm(z, addend, True, eps, weight=gain)
            mean, variance = batch_statistics.without_gradient(z, moments, *running, momentum)
            saved += (x, filters, rounded, z, gain, bias, mean, variance)
            ctx.settings.append((options, eps, activation))
            operands = (z, addend, gain, bias, mean, variance, eps)
            needs_signs = addend is not None and activation == "relu"
            if needs_signs and can_keep_signs(z):
                x, signs = batch_normalize_with_signs.without_gradient(*operands)
            else:
                x = batch_normalize.without_gradient(*operands, activation, True)
                signs = x if needs_signs else None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved, signs)
        return (x, x.detach()) if forked else x

    @staticmethod
    def backward(ctx: Any, *grads: MaybeTensor) -> tuple[MaybeTensor, ...]:
        needs, (*saved, signs) = ctx.needs_input_grad, ctx.saved_tensors
        grad, other_grad, *_ = *checked_gradients("conv_chain", grads), None, None
        if grad is None:
            return (None,) * len(needs)
        of_residual = None
        of_parameters: list[Tensor] = []
        for index in reversed(range(len(ctx.settings))):
            x, filters, rounded, z, gain, bias, *statistics = saved[index * _SAVED_PER_LINK :][:_SAVED_PER_LINK]
            options, *of_norm = ctx.settings[index]
            if signs is not None and signs.dtype == torch.int32:
                z = in_order_of_signs(z)
            of_z, before_activation, of_gain, of_bias = batch_normalize_backward(
                grad, other_grad, signs, z, None, gain, bias, *statistics, *of_norm, True, True, gain.dtype, bias.dtype
            )
            if of_residual is None:
                of_residual = grad if other_grad is None and signs is None else before_activation
            grad, of_filters, _ = convolve_backward(
                of_z, x, filters, rounded, index > 0 or needs[0], True, None, *options
            )
            of_parameters[:0] = of_filters, of_gain, of_bias
            other_grad = signs = None
        return grad if needs[0] else None, of_residual if needs[1] else None, None, None, *of_parameters
