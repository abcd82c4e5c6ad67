"""The residual block of diffusion U-Nets: twice a group norm, an activation and a convolution, beside a shortcut.

The addend is a shift for each image and channel, as a time embedding gives, and comes between the two.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted, wanted_after
from fastops.ops.elementwise.arithmetic import add_op
from fastops.ops.elementwise.fork import add_gradients
from fastops.ops.layers import conv, dropout, group_norm
from fastops.ops.rows.reduce import sum_op

_PIXELS = 0b1100  # the dimensions


class Weights(NamedTuple):
    first_norm: Parameters
    first_conv: Parameters
    second_norm: Parameters
    second_conv: Parameters
    shortcut: Parameters | None


class Options(NamedTuple):
    first_norm: group_norm.Options
    first_conv: conv.Options
    second_norm: group_norm.Options
    dropout: dropout.Dropout
    second_conv: conv.Options
    shortcut: conv.Options
    dtype: torch.dtype  # of the convolutions and the shift


class Saved(NamedTuple):
    first_norm: group_norm.Saved
    first_conv: conv.Saved
    shift: MaybeTensor
    second_norm: group_norm.Saved
    dropout: dropout.Dropout | None
    second_conv: conv.Saved
    shortcut: conv.Saved | None
    shift_dtype: MaybeDType  # of its gradient


class Gradients(NamedTuple):
    input: MaybeTensor
    shift: MaybeTensor
    weights: Weights


def _dropped(images: Any, options: Any) -> Any:
    """In the order of their memory, where the channels are last. It is its own backward."""
    if options is None or images is None:
        return images
    return dropout.backward(options, images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def forward(
    x: Tensor, shift: MaybeTensor, weights: Weights, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    """The images are channels-last."""
    dtype, start = options.dtype, wanted and Wanted(wanted.input)
    hidden, first_norm = group_norm.forward(x, None, weights.first_norm, options.first_norm, start)
    flow = wanted_after(start, weights.first_norm, dtype)
    (hidden,), first_conv = conv.forward(to_dtype(hidden, dtype), None, weights.first_conv, options.first_conv, flow)
    flow = wanted_after(wanted and flow and Wanted(flow.input, wanted.addend), weights.first_conv, dtype)
    hidden = hidden if shift is None else add_op(hidden, shift.view(*shift.shape, 1, 1))
    hidden, second_norm = group_norm.forward(hidden, None, weights.second_norm, options.second_norm, flow)
    drops = None if options.dropout.seed is None else options.dropout
    flow = wanted_after(flow, weights.second_norm, dtype)
    (hidden,), second_conv = conv.forward(_dropped(hidden, drops), None, weights.second_conv, options.second_conv, flow)
    summand, shortcut = x, None
    if weights.shortcut is not None:
        (summand,), shortcut = conv.forward(to_dtype(x, dtype), None, weights.shortcut, options.shortcut, start)
    saved = Saved(first_norm, first_conv, shift, second_norm, drops, second_conv, shortcut, wanted and wanted.addend)
    return add_op(summand, hidden), saved


def backward(saved: Saved, grad: Tensor) -> Gradients:
    second_conv = conv.backward(saved.second_conv, grad)
    second_norm = group_norm.backward(saved.second_norm, _dropped(second_conv.input, saved.dropout))
    grad_shift = None
    if saved.shift_dtype:
        sums = sum_op(second_norm.input, _PIXELS, 1, saved.shift_dtype)
        grad_shift = sums.view(sums.shape[:2])
    first_conv = conv.backward(saved.first_conv, second_norm.input)
    grad_normed = None if first_conv.input is None else to_dtype(first_conv.input, saved.first_norm.input.dtype)
    first_norm = group_norm.backward(saved.first_norm, grad_normed)
    shortcut = conv.backward(saved.shortcut, grad) if saved.shortcut else conv.Gradients(grad, None, FROZEN)
    grad_x = None if first_norm.input is None else add_gradients(first_norm.input, shortcut.input)
    layers = (first_norm, first_conv, second_norm, second_conv, shortcut)
    return Gradients(grad_x, grad_shift, Weights(*[layer.weights for layer in layers]))


def _retrace(saved: Saved, *arguments: Any) -> Saved:
    return forward(saved.first_norm.input, saved.shift, *arguments)[1]


diffusion_block = Layer("diffusion_block", forward, backward, retrace=_retrace)
