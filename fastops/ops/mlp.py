"""Two-layer MLPs, in which the activation and its gradient never make a pass over memory of their own."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.activation import ACTIVATIONS
from fastops.ops.checks import check_choice, check_floats, check_shape, shape_error
from fastops.ops.copy import as_rows, to_dtype
from fastops.ops.dtypes import matmul_dtype
from fastops.ops.gemm import allows_tf32, gemm_activate, gemm_chain, gemm_gate
from fastops.ops.linear import output_dtype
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

MaybeTensor = Tensor | None


@composite(
    "(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, Tensor? residual, Tensor? rounded1, Tensor? rounded2,"
    " str activation, bool keep, ScalarType dtype) -> (Tensor y, Tensor hidden, Tensor slope)"
)
def two_layers(
    x: Tensor,
    w1: Tensor,
    b1: MaybeTensor,
    w2: Tensor,
    b2: MaybeTensor,
    residual: MaybeTensor,
    rounded1: MaybeTensor,
    rounded2: MaybeTensor,
    activation: str,
    keep: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    hidden, slope = gemm_activate(as_rows(x), operand(w1, rounded1).t(), b1, activation, keep, allows_tf32(x))
    return unflatten_rows(product(hidden, operand(w2, rounded2).t(), b2, residual, dtype), x), hidden, slope


two_layers.outputs(two_layers.body)


def _save_two_layers(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, w1, b1, w2, b2, _, rounded1, rounded2 = inputs[:8]
    _, hidden, slope = output
    needs = ctx.needs_input_grad
    ctx.first = Wanted(dtype_if(needs[1], w1), dtype_if(needs[2], b1))
    ctx.second = Wanted(dtype_if(needs[3], w2), dtype_if(needs[4], b2))
    ctx.save_for_backward(
        x if needs[1] else None,
        hidden if needs[3] else None,
        slope,
        operand(w1, rounded1),
        operand(w2, rounded2),
    )


@two_layers.gradient(_save_two_layers)
def _(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
    x, hidden, slope, w1, w2 = ctx.saved_tensors
    rows = as_rows(to_dtype(grad, w2.dtype))
    of_second = parameter_gradients(rows, hidden, ctx.second)
    if not any(ctx.needs_input_grad[:3]):
        return None, None, None, *of_second, grad, None, None
    grad_z = gemm_chain(rows, w2, slope, None, allows_tf32(rows))[0]
    of_first = parameter_gradients(grad_z, None if x is None else as_rows(x), ctx.first)
    grad_x = unflatten_rows(product(grad_z, w1), grad) if ctx.needs_input_grad[0] else None
    return grad_x, *of_first, *of_second, grad, None, None


@composite(
    "(Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, Tensor? residual, Tensor? rounded_gate, Tensor? rounded_up,"
    " Tensor? rounded_down, str activation, bool keep, ScalarType dtype)"
    " -> (Tensor y, Tensor hidden, Tensor gate_slope, Tensor up_slope)"
)
def gated_layers(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    residual, (activation, keep, dtype) = arguments[3], arguments[7:]
    gate, up, down = map(operand, arguments[:3], arguments[4:7])
    hidden, *slopes = gemm_gate(as_rows(x), gate.t(), up.t(), activation, keep, allows_tf32(x))
    return unflatten_rows(product(hidden, down.t(), None, residual, dtype), x), hidden, *slopes


gated_layers.outputs(gated_layers.body)


def _save_gated_layers(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weights, rounded = inputs[0], inputs[1:4], inputs[5:8]
    _, hidden, *slopes = output
    needs = ctx.needs_input_grad
    ctx.wanted = [Wanted(dtype) for dtype in map(dtype_if, needs[1:4], weights)]
    ctx.save_for_backward(
        x if any(needs[1:3]) else None, hidden if needs[3] else None, *slopes, *map(operand, weights, rounded)
    )


@gated_layers.gradient(_save_gated_layers)
def _(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
    x, hidden, gate_slope, up_slope, w_gate, w_up, w_down = ctx.saved_tensors
    rows = as_rows(to_dtype(grad, w_down.dtype))
    of_down = parameter_gradients(rows, hidden, ctx.wanted[2])[0]
    if not any(ctx.needs_input_grad[:3]):
        return None, None, None, of_down, grad
    grad_gate, grad_up = gemm_chain(rows, w_down, gate_slope, up_slope, allows_tf32(rows))
    x = None if x is None else as_rows(x)
    of_gate, of_up = (
        parameter_gradients(grad_gate, x, ctx.wanted[0])[0],
        parameter_gradients(grad_up, x, ctx.wanted[1])[0],
    )
    grad_x = None
    if ctx.needs_input_grad[0]:
        grad_x = unflatten_rows(product(grad_up, w_up, residual=product(grad_gate, w_gate)), grad)
    return grad_x, of_gate, of_up, of_down, grad


def _check_input(op: str, x: Tensor, activation: str) -> torch.dtype:
    check_choice(op, "activation", activation, ACTIVATIONS)
    if x.dim() == 0:
        raise shape_error(op, "x", x, "[..., features]")
    return matmul_dtype(x)


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: MaybeTensor,
    w2: Tensor,
    b2: MaybeTensor,
    *,
    activation: str = "gelu_tanh",
    residual: MaybeTensor = None,
) -> Tensor:
    """`linear(activation(linear(x, w1, b1)), w2, b2) + residual`."""
    check_floats("mlp", x=x, w1=w1, b1=b1, w2=w2, b2=b2, residual=residual)
    dtype = _check_input("mlp", x, activation)
    check_layer("mlp", ("w1", "b1"), w1, b1, x.shape[-1], dtype)
    check_layer("mlp", ("w2", "b2"), w2, b2, w1.shape[0], dtype)
    out_dtype = output_dtype("mlp", x, w2.shape[0], residual, None)
    residual = None if residual is None else to_dtype(residual, out_dtype)
    rounded = rounded_copy(w1, dtype), rounded_copy(w2, dtype)
    return two_layers(
        to_dtype(x, dtype), w1, b1, w2, b2, residual, *rounded, activation, keeps_slopes(), out_dtype
    )[0]


def gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    residual: MaybeTensor = None,
) -> Tensor:
    """`linear(activation(linear(x, w_gate)) * linear(x, w_up), w_down) + residual`."""
    check_floats("gated_mlp", x=x, w_gate=w_gate, w_up=w_up, w_down=w_down, residual=residual)
    dtype = _check_input("gated_mlp", x, activation)
    check_layer("gated_mlp", ("w_gate", ""), w_gate, None, x.shape[-1], dtype)
    check_layer("gated_mlp", ("w_up", ""), w_up, None, x.shape[-1], dtype)
    check_shape("gated_mlp", "w_up", w_up, w_gate.shape)
    check_layer("gated_mlp", ("w_down", ""), w_down, None, w_gate.shape[0], dtype)
    out_dtype = output_dtype("gated_mlp", x, w_down.shape[0], residual, None)
    residual = None if residual is None else to_dtype(residual, out_dtype)
    rounded = [rounded_copy(weight, dtype) for weight in (w_gate, w_up, w_down)]
    return gated_layers(
        to_dtype(x, dtype), w_gate, w_up, w_down, residual, *rounded, activation, keeps_slopes(), out_dtype
    )[0]
