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
from fastops.ops.image.folding_kernels import fold_norm, folded_norm_backward, rectified_conv, rectified_gradient

# The passes that it saves must outweigh its small kernels, whose work grows with the square of the inputs.
FEWEST_BYTES, _MOST_INPUTS = 64 << 20, 256
_MOST_PIXELS = 1 << 29  # that TMA addresses
DTYPES = (torch.bfloat16,)  # In float16 a folded weight could leave the range.


class Unit(NamedTuple):
    input: Tensor
    filters: Parameters
    affine: Parameters
    eps: float


class Folded(NamedTuple):
    """A unit, as `folded_norm_backward` takes it."""

    input: Tensor
    weight: Tensor
    gain: MaybeTensor
    eps: float
    matrix: Tensor
    means: Tensor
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
    (outputs, inputs), pixels = weight.shape[:2], x.shape[0] * x.shape[2] * x.shape[3]
    fits = inputs % 8 == 0 and outputs % 32 == 0 and 0 < 2 * inputs <= min(outputs, 2 * _MOST_INPUTS)
    is_large = fits and type(pixels) is int and FEWEST_BYTES // (outputs * x.itemsize) < pixels < _MOST_PIXELS
    return is_large and has_channels_last(x) and best_path(x.device) == SM90


def forward(main: Unit, residual: Tensor | Unit, wanted: Wanted | None) -> tuple[Tensor, list[Tensor], Any]:
    """The second result has each unit's moments, for `batch_statistics`."""
    bias, folds, units = None, list[Folded](), [main, residual] if isinstance(residual, Unit) else [main]
    for (x, (weight, _), (gain, shift), eps), dtype in zip(units, wanted or (None, None), strict=False):
        bias, *fold = fold_norm(x, weight, gain, eps, shift, bias)
        asked = [dtype is not None, *map(trained_dtype, (weight, gain, shift))]
        folds.append(Folded._make((x, weight, gain, eps, *fold, asked)))
    shortcut = folds[1] if folds[1:] else None
    beside = (shortcut.input, shortcut.matrix) if shortcut else (residual, None)
    y, signs = rectified_conv(main.input, folds[0].matrix, bias, *beside)
    return y, [each.moments for each in folds], wanted and Saved(signs, folds[0], shortcut)


def _unit_backward(unit: Folded, grad: Tensor) -> tuple[MaybeTensor, list[Parameters]]:
    grads = folded_norm_backward(grad, *unit[:-1], *unit.wanted) if any(unit.wanted) else [None] * 4
    return grads[0], [Parameters(grads[1]), Parameters(*grads[2:])]


def backward(saved: Saved, grad: MaybeTensor, other_grad: MaybeTensor = None) -> Gradients:
    grads = (other_grad, None) if grad is None else (grad, other_grad)
    passed = rectified_gradient(*grads, saved.signs)
    grad_x, weights = _unit_backward(saved.main, passed)
    grad_residual, more = _unit_backward(saved.shortcut, passed) if saved.shortcut else (passed, [])
    return Gradients(grad_x, grad_residual, weights + more)


def retrace(saved: Saved, x: MaybeTensor) -> Saved:
    """With the history that a second derivative needs. `x` replaces the main unit's input."""

    def again(unit: Folded) -> Folded:
        return Folded._make((*unit[:4], *fold_norm(*unit[:4], None, None)[1:], unit.wanted))

    main = saved.main if x is None else saved.main._replace(input=x)
    return Saved(saved.signs, again(main), saved.shortcut and again(saved.shortcut))
