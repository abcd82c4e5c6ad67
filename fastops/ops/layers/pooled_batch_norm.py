"""`max_pool(relu(batch_norm(x)))` for channels-last images, with statistics that have been taken already.

The norm and ReLU keep or reverse the order of a channel's values. So the pool runs first, and they see only its result.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator
from fastops.ops.core.layer import Parameters, Wanted
from fastops.ops.elementwise.fork import add_gradients
from fastops.ops.image.pool import window_and_sides
from fastops.ops.image.pool_kernels import (
    LARGEST_BYTE_WINDOW,
    max_pool2d_backward,
    max_pool_before_norm,
    max_pool_before_norm_backward,
)
from fastops.ops.layers import batch_norm


class Pool(NamedTuple):
    """As `max_pool2d` takes them."""

    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: bool

    @property
    def can_run_first(self) -> bool:
        """Every window has a winner, which a byte can number."""
        sides = self.kernel_size if isinstance(self.kernel_size, tuple | list) else [self.kernel_size]
        is_small = all([type(side) is int and side * side <= LARGEST_BYTE_WINDOW for side in sides])
        return is_small and self.dilation in (1, (1, 1), [1, 1])


class Saved(NamedTuple):
    input: Tensor
    winners: Tensor
    norm: batch_norm.Saved  # of the pooled values
    window: list[int]


def forward(
    x: Tensor, parameters: Parameters, options: batch_norm.Options, pool: Pool, wanted: Wanted | None
) -> tuple[Tensor, Any]:
    window, height, width = window_and_sides("max_pool2d", x, *pool)
    weight = None if parameters.weight is None else to_dtype(parameters.weight, accumulator(x.dtype))
    pooled, winners = max_pool_before_norm(x, weight, window, height, width)
    y, norm = batch_norm.forward(pooled, None, parameters, options, wanted)
    return y, wanted and Saved(x, winners, norm, window)


def backward(saved: Saved, grad: MaybeTensor, other_grad: MaybeTensor = None) -> batch_norm.Gradients:
    x, winners, norm, window = saved
    (eps, activation, training), (needs_input, *dtypes) = norm.options, norm.wanted
    if torch.is_grad_enabled() or not training:  # A second derivative needs the norm on all of x.
        spread = max_pool2d_backward(add_gradients(grad, other_grad), winners, window, *x.shape[2:], True)
        return batch_norm.backward(norm._replace(input=x), spread)
    wide = accumulator(x.dtype)
    with_fixed_statistics = norm._replace(options=[eps, activation, False], wanted=[needs_input, wide, wide])
    grad_x, _, sums = batch_norm.backward(with_fixed_statistics, grad, other_grad)
    if needs_input:
        statistics = (norm.weight, norm.mean, norm.variance, eps)
        grad_x = max_pool_before_norm_backward(grad_x, winners, window, x, *statistics, *sums)
    weights = [dtype and to_dtype(each, dtype) for each, dtype in zip(sums, dtypes, strict=True) if each is not None]
    return batch_norm.Gradients(grad_x, None, Parameters(*weights))
