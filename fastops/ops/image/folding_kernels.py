"""The kernels that fold a batch norm in training into a 1x1 convolution. csrc/folding has the derivation.

They take bfloat16 on Hopper, and images as [..., channels].
"""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, accumulator, widen
from fastops.ops.core.layout import maybe_empty
from fastops.ops.core.registry import kernel
from fastops.ops.image.batch_norm_kernels import packed_signs, unpacked_signs
from fastops.ops.matrix.linear_kernels import linear_forward

_UNIT = "Tensor weight, Tensor? gain, Tensor input_sums, SymInt pixels, float eps"
_FOLD = "Tensor folded, Tensor moments, Tensor covariances"


@kernel("folding", "(Tensor left, Tensor right) -> (Tensor products, Tensor sums)")
def pixel_sums(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Of left rightᵀ, and of left."""
    left, right = [widen(each).reshape(-1, each.shape[-1]) for each in (left, right)]
    return left.T @ right, left.sum(0)


@pixel_sums.outputs
def _(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    rows, wide = left.shape[-1], accumulator(left.dtype)
    return left.new_empty((rows, right.shape[-1]), dtype=wide), left.new_empty(rows, dtype=wide)


pixel_sums.cost = Cost(flops=lambda left, right: 2 * left.numel() * right.shape[-1])


@kernel(
    "folding",
    f"({_UNIT}, Tensor products, Tensor? bias, Tensor? other_bias, ScalarType dtype) -> (Tensor folded_bias, {_FOLD})",
)
def fold_norm(weight: Tensor, gain: MaybeTensor, input_sums: Tensor, pixels: int, eps: float, *rest: Any) -> Any:
    """From the sums of x and of x xᵀ: the bias and the weight of one layer that does the norm's work too, and the
    moments of what the norm would have seen, with its covariances with x.
    """
    (products, *biases, dtype), weight, means = rest, widen(weight), input_sums / pixels
    covariances = weight @ (products / pixels - means[:, None] * means)
    variance = (covariances * weight).sum(1).clamp(min=0)
    folded = (weight * (torch.rsqrt(variance + eps) * (1 if gain is None else gain))[:, None]).to(dtype)
    bias = sum([widen(each) for each in biases if each is not None], -widen(folded) @ means)
    moments = torch.stack([torch.full_like(variance, pixels), weight @ means, variance * pixels])
    return bias, folded, moments[None], covariances


@fold_norm.outputs
def _(weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    outputs, wide = weight.shape[0], accumulator(weight.dtype)
    layouts = ((outputs,), wide), (weight.shape, rest[-1]), ((1, 3, outputs), wide), (weight.shape, wide)
    return tuple([weight.new_empty(shape, dtype=dtype) for shape, dtype in layouts])


@kernel(
    "folding",
    f"({_UNIT}, {_FOLD}, Tensor products, Tensor sums, bool needs_input, ScalarType? weight_dtype,"
    " ScalarType? gain_dtype, ScalarType? bias_dtype)"
    " -> (Tensor? feedback, Tensor? offset, Tensor? grad_weight, Tensor? grad_gain, Tensor? grad_bias)",
)
def unfold_gradients(weight: Tensor, gain: MaybeTensor, input_sums: Tensor, pixels: int, eps: float, *rest: Any) -> Any:
    """From the sums of g xᵀ and of g. The gradient of x is `g @ folded + x @ feedback + offset`."""
    (folded, moments, covariances, products, sums), weight, means = rest[:5], widen(weight), input_sums / pixels
    rstd, centred = torch.rsqrt(moments[0, 2] / pixels + eps), products - sums[:, None] * means
    grad_gain = rstd * (centred * weight).sum(1)
    scale, slope = rstd * (1 if gain is None else gain), -rstd * grad_gain / pixels
    feedback = (widen(folded).T @ (weight * slope[:, None])).to(folded.dtype)
    offset = -(sums / pixels) @ widen(folded) - means @ widen(feedback)
    return feedback, offset, scale[:, None] * (centred + pixels * slope[:, None] * covariances), grad_gain, sums


@unfold_gradients.outputs
def _(weight: Tensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    (outputs, inputs), dtype, (needs_input, weight_dtype, *dtypes) = weight.shape, rest[4].dtype, rest[-4:]
    return (
        maybe_empty(weight, (inputs, inputs), dtype if needs_input else None),
        maybe_empty(weight, (inputs,), accumulator(dtype) if needs_input else None),
        maybe_empty(weight, weight.shape, weight_dtype),
        *[maybe_empty(weight, (outputs,), each) for each in dtypes],
    )


@kernel(
    "folding",
    "(Tensor x, Tensor matrix, Tensor bias, Tensor? residual, Tensor? x2, Tensor? matrix2) -> (Tensor y, Tensor signs)",
)
def rectified_linear(x: Tensor, matrix: Tensor, bias: Tensor, residual: MaybeTensor, *second: Any) -> Any:
    y = linear_forward.body(x, matrix, bias, residual, x.dtype, False, *second).relu().to(x.dtype)
    return y, packed_signs(y)


@rectified_linear.outputs
def _(x: Tensor, matrix: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    y = x.new_empty((*x.shape[:-1], matrix.shape[0]))
    return y, x.new_empty(y.numel() * x.element_size() // 64, dtype=torch.int32)


rectified_linear.cost = Cost(
    flops=lambda x, matrix, bias, residual, x2, _: 2 * matrix.shape[0] * (x.numel() + (0 if x2 is None else x2.numel()))
)


@kernel("folding", "(Tensor grad, Tensor? other_grad, Tensor signs) -> Tensor")
def rectified_gradient(grad: Tensor, other_grad: MaybeTensor, signs: Tensor) -> Tensor:
    total = widen(grad) if other_grad is None else widen(grad) + other_grad
    return torch.where(unpacked_signs(signs, grad) != 0, total, 0)


rectified_gradient.outputs(lambda grad, *_: grad.new_empty(grad.shape))
