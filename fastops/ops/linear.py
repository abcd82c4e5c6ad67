"""The linear layer, with its epilogues."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.activation import ACTIVATIONS
from fastops.ops.arithmetic import add, times
from fastops.ops.checks import check_choice, check_floats, check_mixable, check_shape, complaint, shape_error
from fastops.ops.copy import as_rows, to_dtype
from fastops.ops.dtypes import accumulator, matmul_dtype
from fastops.ops.gemm import addressable, allows_tf32, gemm_activate
from fastops.ops.projection import (
    Wanted,
    check_layer,
    dtype_if,
    keeps_slopes,
    operand,
    parameter_gradients,
    product,
    rounded_copy,
    unflatten_rows,
)
from fastops.ops.registry import composite


@composite(
    "(Tensor x, Tensor weight, Tensor? rounded, Tensor? bias, Tensor? residual, ScalarType dtype) -> Tensor"
)
def project(
    x: Tensor,
    weight: Tensor,
    rounded: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return unflatten_rows(product(as_rows(x), operand(weight, rounded).t(), bias, residual, dtype), x)


@composite(
    "(Tensor x, Tensor weight, Tensor? rounded, Tensor? bias, str activation, bool keep) -> (Tensor y, Tensor slope)"
)
def project_activated(
    x: Tensor, weight: Tensor, rounded: Tensor | None, bias: Tensor | None, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    y, slope = gemm_activate(as_rows(x), operand(weight, rounded).t(), bias, activation, keep, allows_tf32(x))
    return unflatten_rows(y, x), slope


project.outputs(project.body)
project_activated.outputs(project_activated.body)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, rounded, bias = inputs[:4]
    needs_x, needs_weight, _, needs_bias = ctx.needs_input_grad[:4]
    slope = output[1] if isinstance(output, tuple) else None
    ctx.save_for_backward(x if needs_weight else None, operand(weight, rounded) if needs_x else None, slope)
    ctx.wanted, ctx.dtype = Wanted(dtype_if(needs_weight, weight), dtype_if(needs_bias, bias)), x.dtype


@project.gradient(_save)
@project_activated.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, slope = ctx.saved_tensors
    rows = as_rows(to_dtype(grad, ctx.dtype))
    if slope is not None:
        rows = times(rows, slope)
    if x is not None and weight is not None:
        rows = addressable(rows)
    grad_x = None if weight is None else unflatten_rows(product(rows, weight), grad)
    grad_weight, grad_bias = parameter_gradients(rows, None if x is None else as_rows(x), ctx.wanted)
    return grad_x, grad_weight, None, grad_bias, grad


def affine(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """`linear`, on checked arguments."""
    dtype = matmul_dtype(x)
    x, rounded = to_dtype(x, dtype), rounded_copy(weight, dtype)
    if activation is None:
        return project(
            x, weight, rounded, bias, None if residual is None else to_dtype(residual, out_dtype), out_dtype
        )
    y = project_activated(x, weight, rounded, bias, activation, keeps_slopes())[0]
    return to_dtype(y if residual is None else add(y, residual), out_dtype)


def output_dtype(
    op: str, x: Tensor, features: int, residual: Tensor | None, out_dtype: torch.dtype | None
) -> torch.dtype:
    """Checks the options of a layer's last epilogue, and gives the dtype of its result."""
    dtype = matmul_dtype(x)
    if out_dtype is not None and out_dtype not in (dtype, accumulator(dtype)):
        raise TypeError(complaint(op, "out_dtype", out_dtype, f"{dtype}, or float32 for a half type"))
    if residual is None:
        return out_dtype or dtype
    check_shape(op, "residual", residual, (*x.shape[:-1], features))
    check_mixable(op, "the dtype of residual", residual.dtype, dtype)
    return out_dtype or torch.promote_types(dtype, residual.dtype)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.linear`; with the options, `activation(input @ weight.T + bias) + residual`.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". `out_dtype=torch.float32` returns the accumulators
    of a half-precision product.
    """
    check_floats("linear", input=input, weight=weight, bias=bias, residual=residual)
    if input.dim() == 0:
        raise shape_error("linear", "input", input, "[..., in_features]")
    if activation is not None:
        check_choice("linear", "activation", activation, ACTIVATIONS)
    is_vector = isinstance(weight, Tensor) and weight.dim() == 1
    if is_vector:
        weight, residual = weight.unsqueeze(0), None if residual is None else residual.unsqueeze(-1)
    if bias is not None and bias.dim() <= 1 and bias.numel() == 1:
        bias = bias.expand(weight.shape[:1])
    check_layer("linear", ("weight", "bias"), weight, bias, input.shape[-1], matmul_dtype(input))
    y = affine(
        input,
        weight,
        bias,
        residual,
        activation,
        output_dtype("linear", input, weight.shape[0], residual, out_dtype),
    )
    return y.squeeze(-1) if is_vector else y
