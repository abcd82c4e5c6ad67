"""LayerNorm or RMSNorm of `x + update`. The second output is that sum, if there is an update."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted
from fastops.ops.matrix.float8_kernels import float8_norm
from fastops.ops.rows.norm_kernels import layer_norm_backward, layer_norm_forward, rms_norm_backward, rms_norm_forward


class Options(NamedTuple):
    centered: bool  # as LayerNorm is
    eps: float
    casting: str
    dtype: torch.dtype  # of the result


class Saved(NamedTuple):
    input: Tensor  # with the update added
    mean_rstd: Tensor
    weight: MaybeTensor
    bias: MaybeTensor  # only to give the output again
    settings: list[Any]  # the options, and the dtypes of the four gradients


class Gradients(NamedTuple):
    input: Any
    update: Any
    weights: Parameters
    output: MaybeTensor  # forward's, on request


def forward(
    x: Tensor, update: MaybeTensor, parameters: Parameters, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any]:
    return forward_for(None, x, update, parameters, options, wanted)[:2]


def forward_for(
    recipe: str | None, x: Tensor, update: MaybeTensor, parameters: Parameters, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any, MaybeTensor]:
    """Before a linear layer with that FP8 recipe. Also gives the scale of the result, if the layer can use it."""
    (centered, eps, casting, dtype), (weight, bias) = options, parameters
    # The tuned kernel takes a half-precision branch first, and a float32 stream second.
    addends = (x, None) if update is None else (update, x) if update.itemsize < x.itemsize else (x, update)
    arguments, scale = (*addends, weight, bias, eps, casting, dtype), None
    if recipe == "tensorwise" and dtype != torch.float64:
        y, summed, mean_rstd, scale = float8_norm(*arguments, centered)
    else:
        y, summed, mean_rstd = (layer_norm_forward if centered else rms_norm_forward)(*arguments)
    outputs = (y,) if summed is None else (y, summed)
    if wanted is None:
        return outputs, None, scale
    settings = [options, *wanted, trained_dtype(weight), trained_dtype(bias)]
    return outputs, Saved(x if summed is None else summed, mean_rstd, weight, bias, settings), scale


def backward(saved: Saved, grad: MaybeTensor, residual: MaybeTensor = None, *, with_output: bool = False) -> Gradients:
    """`residual` is the gradient that reaches the sum by other ways."""
    h, mean_rstd, weight, bias, (options, x_dtype, update_dtype, *parameter_dtypes) = saved
    if grad is None:
        grads = [None if residual is None else dtype and to_dtype(residual, dtype) for dtype in (x_dtype, update_dtype)]
        return Gradients(grads[0], grads[1], FROZEN, None)
    if torch.is_grad_enabled():  # A second derivative flows through the statistics too.
        mean_rstd = forward(h, None, Parameters(weight, bias), options, Wanted(None))[1].mean_rstd
    wide = h.dtype
    narrow: MaybeDType = update_dtype if x_dtype is None or x_dtype is wide else x_dtype
    asked = (bool(x_dtype or update_dtype), None if narrow is wide else narrow, *parameter_dtypes)
    grad_h, narrowed, grad_weight, grad_bias, y = (layer_norm_backward if options.centered else rms_norm_backward)(
        grad, residual, h, mean_rstd, weight, bias, options.casting, *asked, options.dtype if with_output else None
    )
    return Gradients(
        x_dtype and (grad_h if x_dtype is wide else narrowed),
        update_dtype and (grad_h if update_dtype is wide else narrowed),
        Parameters(grad_weight, grad_bias),
        y,
    )


layer_norm = Layer("layer_norm", forward, backward, retrace=None)
rms_norm = Layer("rms_norm", forward, backward, retrace=None)
