"""The kernels that fold a batch norm in training into a 1x1 convolution. csrc/folding has the derivation.

They take bfloat16 images on Hopper, and give channels-last ones.
"""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.channel_order import empty_in_order
from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, accumulator, widen
from fastops.ops.core.layout import maybe_empty
from fastops.ops.core.registry import kernel
from fastops.ops.image.batch_norm_kernels import packed_signs, unpacked_signs

_UNIT = "Tensor x, Tensor weight, Tensor? gain, float eps"
_FOLD = "Tensor folded, Tensor means, Tensor moments, Tensor covariances"


def _rows(images: Tensor) -> Tensor:
    return widen(images).permute(0, 2, 3, 1).reshape(-1, images.shape[1])


def _images(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(like.shape[0], *like.shape[2:], rows.shape[1]).permute(0, 3, 1, 2)


@kernel("folding", f"({_UNIT}, Tensor? bias, Tensor? other_bias) -> (Tensor folded_bias, {_FOLD})")
def fold_norm(x: Tensor, weight: Tensor, gain: MaybeTensor, eps: float, *biases: MaybeTensor) -> tuple[Tensor, ...]:
    """The bias and the matrix of one layer that does the norm's work too; then the means of x, the moments of what
    the norm would have seen, and its covariances with x.
    """
    rows, weight = _rows(x), widen(weight).flatten(1)
    pixels, means = rows.shape[0], rows.mean(0)
    covariances = weight @ ((rows - means).T @ (rows - means) / pixels)
    variance = (covariances * weight).sum(1).clamp(min=0)
    folded = (weight * (torch.rsqrt(variance + eps) * (1 if gain is None else gain))[:, None]).to(x.dtype)
    bias = sum([widen(each) for each in biases if each is not None], -widen(folded) @ means)
    moments = torch.stack([torch.full_like(variance, pixels), weight @ means, variance * pixels])
    return bias, folded, means, moments[None], covariances


@fold_norm.outputs
def _(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    outputs, inputs = weight.shape[:2]
    shapes = (outputs,), (inputs,), (1, 3, outputs), (outputs, inputs)
    bias, *statistics = [x.new_empty(shape, dtype=accumulator(x.dtype)) for shape in shapes]
    return bias, x.new_empty((outputs, inputs)), *statistics


fold_norm.cost = Cost(flops=lambda x, *_: 2 * x.numel() * x.shape[1])


@kernel(
    "folding",
    f"(Tensor grad, {_UNIT}, {_FOLD}, bool needs_input, ScalarType? weight_dtype, ScalarType? gain_dtype,"
    " ScalarType? bias_dtype) -> (Tensor? grad_x, Tensor? grad_weight, Tensor? grad_gain, Tensor? grad_bias)",
)
def folded_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, gain: MaybeTensor, eps: float, *rest: Any) -> Any:
    folded, means, moments, covariances = rest[:4]
    g, centred, matrix = _rows(grad), _rows(x) - means, widen(weight).flatten(1)
    pixels, products = g.shape[0], g.T @ centred
    rstd = torch.rsqrt(moments[0, 2] / pixels + eps)
    grad_gain = rstd * (products * matrix).sum(1)
    scale, slope = (rstd * (1 if gain is None else gain))[:, None], (-rstd * grad_gain / pixels)[:, None]
    grad_x = (g - g.mean(0)) @ widen(folded) + centred @ (widen(folded).T @ (matrix * slope))
    return _images(grad_x, x), (scale * (products + pixels * slope * covariances))[..., None, None], grad_gain, g.sum(0)


@folded_norm_backward.outputs
def _(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    (needs_input, weight_dtype, *dtypes), strides = rest[-4:], (weight.shape[1], 1, *weight.stride()[2:])
    return (
        empty_in_order(x, x.shape, True) if needs_input else None,
        weight_dtype and weight.new_empty_strided(weight.shape, strides, dtype=weight_dtype),
        *[maybe_empty(weight, weight.shape[:1], each) for each in dtypes],
    )


folded_norm_backward.cost = Cost(
    flops=lambda grad, x, *rest: 2 * x.shape[1] * (grad.numel() + rest[-4] * (grad.numel() + x.numel()))
)


@kernel(
    "folding",
    "(Tensor x, Tensor matrix, Tensor bias, Tensor residual, Tensor? residual_matrix) -> (Tensor y, Tensor signs)",
)
def rectified_conv(x: Tensor, matrix: Tensor, bias: Tensor, residual: Tensor, residual_matrix: MaybeTensor) -> Any:
    """ReLU of the sum of a 1x1 convolution and a residual, which may pass through another."""
    beside = _rows(residual) if residual_matrix is None else _rows(residual) @ widen(residual_matrix).T
    y = (_rows(x) @ widen(matrix).T + bias + beside).relu().to(x.dtype)
    return _images(y, x), packed_signs(y)


@rectified_conv.outputs
def _(x: Tensor, matrix: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    y = empty_in_order(x, (x.shape[0], matrix.shape[0], *x.shape[2:]), True)
    return y, x.new_empty(y.numel() * x.element_size() // 64, dtype=torch.int32)


rectified_conv.cost = Cost(
    flops=lambda x, matrix, _, residual, other: (
        2 * matrix.shape[0] * (x.numel() + (other is not None) * residual.numel())
    )
)


@kernel("folding", "(Tensor grad, Tensor? other_grad, Tensor signs) -> Tensor")
def rectified_gradient(grad: Tensor, other_grad: MaybeTensor, signs: Tensor) -> Tensor:
    total = _rows(grad) if other_grad is None else _rows(grad) + _rows(other_grad)
    return _images(torch.where(unpacked_signs(signs, total.to(grad.dtype)) != 0, total, 0), grad)


rectified_gradient.outputs(lambda grad, *_: empty_in_order(grad, grad.shape, True))
