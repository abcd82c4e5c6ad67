"""The linear layer, with its epilogues."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import (
    check_choice,
    check_floats,
    check_layer,
    check_mixable,
    check_shape,
    complaint,
    shape_error,
)
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor, accumulator, matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.memo import by_signature
from fastops.ops.core.recipes import checked_recipe, in_recipe
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.elementwise.activation import activation as activate
from fastops.ops.elementwise.arithmetic import add
from fastops.ops.layers import linear as plain_layer
from fastops.ops.layers import linear_activation as activated_layer


def output_dtype(
    op: str, dtype: torch.dtype, shape: tuple[int, ...], residual: MaybeTensor, out_dtype: MaybeDType
) -> torch.dtype:
    """Checks the options of a layer's last epilogue, and gives the dtype of its result. `dtype` is the product's."""
    if out_dtype is not None and out_dtype not in (dtype, accumulator(dtype)):
        raise TypeError(complaint(op, "out_dtype", out_dtype, f"{dtype}, or float32 for a half type"))
    if residual is None:
        return out_dtype or dtype
    check_shape(op, "residual", residual, shape)
    check_mixable(op, "the dtype of residual", residual.dtype, dtype)
    return out_dtype or torch.promote_types(dtype, residual.dtype)


def _with_usual_shapes(weight: Tensor, bias: MaybeTensor, residual: MaybeTensor) -> tuple[Tensor, Any, Any]:
    """torch also takes a vector for the weight, and one value for the bias."""
    if weight.dim() == 1:
        weight, residual = weight.unsqueeze(0), None if residual is None else residual.unsqueeze(-1)
    if bias is not None and bias.dim() <= 1 and bias.numel() == 1:
        bias = bias.expand(weight.shape[:1])
    return weight, bias, residual


@by_signature
def _check(
    x: Tensor, weight: Tensor, bias: MaybeTensor, activation: str | None, residual: MaybeTensor, out_dtype: MaybeDType
) -> tuple[torch.dtype, torch.dtype, bool]:
    """The dtypes of the product and of the result, and whether the shapes are the usual ones."""
    check_floats("linear", 2, input=x, weight=weight, bias=bias, residual=residual)
    if x.dim() == 0:
        raise shape_error("linear", "input", x, "[..., in_features]")
    if activation is not None:
        check_choice("linear", "activation", activation, ACTIVATIONS)
    matrix, row, residual = _with_usual_shapes(weight, bias, residual)
    dtype = matmul_dtype(x)
    check_layer("linear", ("weight", "bias"), matrix, row, x.shape[-1], dtype)
    result = output_dtype("linear", dtype, (*x.shape[:-1], matrix.shape[0]), residual, out_dtype)
    return dtype, result, matrix is weight and row is bias


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    float8: bool | str | None = False,
) -> Tensor:
    """As `torch.nn.functional.linear`; with the options, `activation(input @ weight.T + bias) + residual`.

    `activation` is "relu", "relu2", "gelu", "gelu_tanh" or "silu". `out_dtype=torch.float32` returns the result of
    half-precision operands unrounded. `float8` is True, "tensorwise" or "rowwise" to run all three products in FP8.
    """
    x_dtype, dtype, has_usual_shapes = _check(input, weight, bias, activation, residual, out_dtype)
    is_vector = not has_usual_shapes and weight.dim() == 1
    if not has_usual_shapes:
        weight, bias, residual = _with_usual_shapes(weight, bias, residual)
    parameters, options = Parameters(weight, bias), plain_layer.Options(dtype)
    if float8 not in (None, False):
        parameters = in_recipe(parameters, checked_recipe("linear", float8))
    if activation is None:
        addend = None if residual is None else to_dtype(residual, dtype)
        y = plain_layer.linear(input, addend, parameters, options, x_dtype)
    elif out_dtype not in (None, x_dtype):  # The epilogue's activations give only the operands' dtype.
        y = activate(plain_layer.linear(input, None, parameters, options, x_dtype), None, activation, 0.0, 0.0)
        y = y if residual is None else add(y, residual)
    else:
        y = activated_layer.linear_activation(input, None, parameters, activated_layer.Options(activation), x_dtype)
        y = to_dtype(y if residual is None else add(y, residual), dtype)
    return y.squeeze(-1) if is_vector else y
