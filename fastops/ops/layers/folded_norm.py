"""`relu(batch_norm(conv(x)) + residual)` in training, for a 1x1 convolution that widens channels-last images.

The norm is folded into the convolution, whose own result is never stored. The residual may come through a second such
unit, and both are then one product.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.channel_order import has_channels_last
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import Parameters, Wanted
from fastops.ops.core.paths import SM90, best_path
from fastops.ops.image.folding_kernels import (
    fold_norm,
    pixel_sums,
    rectified_gradient,
    rectified_linear,
    unfold_gradients,
)
from fastops.ops.layers import conv
from fastops.ops.matrix.linear_kernels import linear_forward

# The passes that it saves must outweigh its small kernels, whose work grows with the square of the inputs.
FEWEST_BYTES, _MOST_INPUTS = 64 << 20, 256
DTYPES = (torch.bfloat16,)  # In float16 a folded weight could leave the range.


class Unit(NamedTuple):
    input: Tensor
    filters: Parameters
    affine: Parameters
    eps: float


class Folded(NamedTuple):
    """What backward needs of a unit. From `input_sums` on it is as `unfold_gradients` takes it."""

    input: Tensor
    weight: Tensor
    gain: MaybeTensor
    input_sums: Tensor
    pixels: int
    eps: float
    matrix: Tensor
    moments: Tensor
    covariances: Tensor
    wanted: list[Any]


class Saved(NamedTuple):
    signs: Tensor
    main: Folded
    shortcut: Folded | None


class Gradients(NamedTuple):
    input: MaybeTensor
    residual: MaybeTensor
    weights: list[Parameters]  # of each unit's convolution and norm


def pays(x: Tensor, filters: Parameters) -> bool:
    """For a convolution of stride 1, without padding or groups. A size that is symbolic is taken to be small."""
    weight: Any = filters.weight
    if x.dtype not in DTYPES or weight.shape[1:] != (x.shape[1], 1, 1) or filters.bias is not None:
        return False
    (outputs, inputs), elements = weight.shape[:2], x.numel()
    fits = inputs % 8 == 0 and outputs % 32 == 0 and 0 < 2 * inputs <= min(outputs, 2 * _MOST_INPUTS)
    is_large = fits and type(elements) is int and elements // inputs * outputs * x.itemsize > FEWEST_BYTES
    return is_large and has_channels_last(x) and best_path(x.device) == SM90


def _rows(images: Any) -> Any:
    return None if images is None else images.permute(0, 2, 3, 1)


def _fold(
    x: Tensor, weight: Any, gain: MaybeTensor, eps: float, asked: Any, *biases: MaybeTensor
) -> tuple[Any, Folded]:
    rows, pixels = _rows(x), x.numel() // x.shape[1]
    products, sums = pixel_sums(rows, rows)
    bias, *fold = fold_norm(weight.flatten(1), gain, sums, pixels, eps, products, *biases, x.dtype)
    return bias, Folded._make((x, weight, gain, sums, pixels, eps, *fold, asked))


def forward(main: Unit, residual: Tensor | Unit, wanted: Wanted | None) -> tuple[Tensor, list[Tensor], Any]:
    """The second result has each unit's moments, for `batch_statistics`."""
    bias, folds, units = None, list[Folded](), [main, residual] if isinstance(residual, Unit) else [main]
    for (x, (weight, _), (gain, shift), eps), dtype in zip(units, wanted or (None, None), strict=False):
        asked = [dtype is not None, *map(trained_dtype, (weight, gain, shift))]
        bias, folded = _fold(x, weight, gain, eps, asked, shift, bias)
        folds.append(folded)
    shortcut = folds[1] if folds[1:] else None
    beside = (None, _rows(shortcut.input), shortcut.matrix) if shortcut else (_rows(residual), None, None)
    y, signs = rectified_linear(_rows(main.input), folds[0].matrix, bias, *beside)
    y = y.permute(0, 3, 1, 2).detach()  # Autograd lets nobody change a view that a node returns.
    return y, [each.moments for each in folds], wanted and Saved(signs, folds[0], shortcut)


def _unfold(unit: Folded, grad: Tensor) -> tuple[MaybeTensor, list[Parameters]]:
    if not any(unit.wanted):
        return None, [Parameters(None), Parameters(None)]
    rows, grad_x = _rows(unit.input), None
    feedback, offset, grad_weight, *of_norm = unfold_gradients(
        unit.weight.flatten(1), *unit[2:-1], *pixel_sums(grad, rows), *unit.wanted
    )
    if feedback is not None:
        grad_x = linear_forward(grad, unit.matrix.T, offset, None, grad.dtype, False, rows, feedback.T)
        grad_x = grad_x.permute(0, 3, 1, 2)
    grad_weight = None if grad_weight is None else conv.shaped_like_weight(grad_weight, unit.weight)
    return grad_x, [Parameters(grad_weight), Parameters(*of_norm)]


def backward(saved: Saved, grad: MaybeTensor, other_grad: MaybeTensor = None) -> Gradients:
    grads = (other_grad, None) if grad is None else (grad, other_grad)
    passed = rectified_gradient(*map(_rows, grads), saved.signs)
    grad_x, weights = _unfold(saved.main, passed)
    grad_residual, more = _unfold(saved.shortcut, passed) if saved.shortcut else (passed.permute(0, 3, 1, 2), [])
    return Gradients(grad_x, grad_residual, weights + more)


def retrace(saved: Saved, x: MaybeTensor) -> Saved:
    """With the history that a second derivative needs. `x` replaces the main unit's input."""

    def again(unit: Folded, x: MaybeTensor = None) -> Folded:
        return _fold(unit.input if x is None else x, unit.weight, unit.gain, unit.eps, unit.wanted, None, None)[1]

    return Saved(saved.signs, again(saved.main, x), saved.shortcut and again(saved.shortcut))
