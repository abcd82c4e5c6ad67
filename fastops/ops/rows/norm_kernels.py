"""The kernels of LayerNorm and RMSNorm, over the last dimension."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor, accumulator, widen
from fastops.ops.core.layout import maybe_empty
from fastops.ops.core.registry import Operator

_FORWARD = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, str casting, ScalarType dtype)"
    " -> (Tensor y, Tensor? summed, Tensor mean_rstd)"
)
# Each optional dtype asks for one more result.
_BACKWARD = (
    "(Tensor grad_y, Tensor? grad_summed, Tensor h, Tensor mean_rstd, Tensor? weight, Tensor? bias, str casting,"
    " bool needs_input, ScalarType? copy_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype, ScalarType? y_dtype)"
    " -> (Tensor? grad_h, Tensor? grad_h_copy, Tensor? grad_weight, Tensor? grad_bias, Tensor? y)"
)


def _multiplier(weight: MaybeTensor, casting: str) -> Tensor | int:
    return 1 if weight is None else widen(weight) + 1 if casting == "gemma" else weight


def _affine(normed: Tensor, weight: MaybeTensor, bias: MaybeTensor, casting: str, dtype: torch.dtype) -> Tensor:
    rounded = widen(normed.to(dtype)) if casting == "llama" else normed
    return rounded * _multiplier(weight, casting) + (0 if bias is None else bias)


def _forward(centered: bool, x: Tensor, residual: MaybeTensor, *rest: Any) -> tuple[Tensor, ...]:
    weight, bias, eps, casting, _ = rest
    summed = x if residual is None else x + residual
    h = widen(summed)
    mean = h.mean(-1, keepdim=True) if centered else h.new_zeros((*h.shape[:-1], 1))
    if centered:  # A nearly constant row would magnify the rounding error of the sum.
        mean = mean + (h - mean).mean(-1, keepdim=True)
    rstd = torch.rsqrt((h - mean).square().mean(-1, keepdim=True) + eps)
    y = _affine((h - mean) * rstd, weight, bias, casting, summed.dtype)
    return y, h, torch.cat([mean, rstd], -1).reshape(math.prod(x.shape[:-1]), 2)


def _forward_outputs(x: Tensor, residual: MaybeTensor, *options: Any) -> tuple[MaybeTensor, ...]:
    return (
        x.new_empty(x.shape, dtype=options[-1]),
        maybe_empty(x, x.shape, None if residual is None else torch.promote_types(x.dtype, residual.dtype)),
        x.new_empty((math.prod(x.shape[:-1]), 2), dtype=accumulator(x.dtype)),
    )


def _backward(centered: bool, grad_y: Tensor, grad_summed: MaybeTensor, h: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """With `y_dtype` it also gives forward's result, which a caller then need not keep. Only that takes `bias`."""
    mean_rstd, weight, bias, casting = rest[:4]
    mean, rstd = mean_rstd.reshape(*h.shape[:-1], 2).split(1, -1)
    normed, grad_y = (h - mean) * rstd, widen(grad_y)
    g = grad_y * _multiplier(weight, casting)
    along_ones = g.mean(-1, keepdim=True) if centered else 0
    grad_h = (g - along_ones - normed * (g * normed).mean(-1, keepdim=True)) * rstd
    if grad_summed is not None:
        grad_h = grad_h + grad_summed
    grad_weight, grad_bias = (grad_y * normed).sum_to_size(h.shape[-1]), grad_y.sum_to_size(h.shape[-1])
    return grad_h, grad_h, grad_weight, grad_bias, _affine(normed, weight, bias, casting, h.dtype)


def _backward_outputs(grad_y: Tensor, grad_summed: MaybeTensor, h: Tensor, *options: Any) -> tuple[MaybeTensor, ...]:
    needs_input, copy_dtype, weight_dtype, bias_dtype, y_dtype = options[-5:]
    return (
        maybe_empty(h, h.shape, h.dtype if needs_input else None),
        maybe_empty(h, h.shape, copy_dtype),
        maybe_empty(h, h.shape[-1:], weight_dtype),
        maybe_empty(h, h.shape[-1:], bias_dtype),
        maybe_empty(h, h.shape, y_dtype),
    )


def _kernels(name: str, centered: bool) -> tuple[Operator, Operator]:
    forward = Operator(f"{name}_forward", partial(_forward, centered), _FORWARD, "norm")
    backward = Operator(f"{name}_backward", partial(_backward, centered), _BACKWARD, "norm")
    forward.outputs(_forward_outputs)
    backward.outputs(_backward_outputs)
    return forward, backward


layer_norm_forward, layer_norm_backward = _kernels("layer_norm", centered=True)
rms_norm_forward, rms_norm_backward = _kernels("rms_norm", centered=False)
