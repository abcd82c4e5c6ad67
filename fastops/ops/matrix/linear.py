"""The linear layer, with its epilogues."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_floats, check_mixable, check_shape, complaint, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import accumulator, matmul_dtype
from fastops.ops.core.gradients import dtype_if, may_run_backward
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.elementwise.activation import activation as activate
from fastops.ops.elementwise.arithmetic import add, times
from fastops.ops.matrix.gemm import allows_tf32
from fastops.ops.matrix.projection import Wanted, check_layer, layer_gradients, operand, project, project_activated


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias = inputs[:3]
    _, rounded, *slope = output
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    ctx.save_for_backward(x if needs_weight else None, operand(weight, rounded) if needs_x else None, *slope)
    ctx.wanted, ctx.dtype = Wanted(dtype_if(needs_weight, weight), dtype_if(needs_bias, bias)), x.dtype


@project.gradient(_save)
@project_activated.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    x, weight, *slope = ctx.saved_tensors
    grad_z = times(grad, *slope) if slope else to_dtype(grad, ctx.dtype)
    grad_x, _, grad_weight, grad_bias = layer_gradients(grad_z, x, weight, ctx.wanted)
    return grad_x, grad_weight, grad_bias, grad


def output_dtype(
    op: str, x: Tensor, features: int, residual: Tensor | None, out_dtype: torch.dtype | None
) -> torch.dtype:
    """Checks the options of a layer's last epilogue, and gives the dtype of its result. `x` is already cast."""
    if out_dtype is not None and out_dtype not in (x.dtype, accumulator(x.dtype)):
        raise TypeError(complaint(op, "out_dtype", out_dtype, f"{x.dtype}, or float32 for a half type"))
    if residual is None:
        return out_dtype or x.dtype
    check_shape(op, "residual", residual, (*x.shape[:-1], features))
    check_mixable(op, "the dtype of residual", residual.dtype, x.dtype)
    return out_dtype or torch.promote_types(x.dtype, residual.dtype)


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

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". `out_dtype=torch.float32` returns the result of
    half-precision operands unrounded.
    """
    check_floats("linear", 2, input=input, weight=weight, bias=bias, residual=residual)
    if input.dim() == 0:
        raise shape_error("linear", "input", input, "[..., in_features]")
    if activation is not None:
        check_choice("linear", "activation", activation, ACTIVATIONS)
    is_vector = weight.dim() == 1
    if is_vector:
        weight, residual = weight.unsqueeze(0), None if residual is None else residual.unsqueeze(-1)
    if bias is not None and bias.dim() <= 1 and bias.numel() == 1:
        bias = bias.expand(weight.shape[:1])
    x = to_dtype(input, matmul_dtype(input))
    check_layer("linear", ("weight", "bias"), weight, bias, x.shape[-1], x.dtype)
    dtype = output_dtype("linear", x, weight.shape[0], residual, out_dtype)
    if activation is None:
        y = project(x, weight, bias, None if residual is None else to_dtype(residual, dtype), dtype, allows_tf32())[0]
    elif out_dtype not in (None, x.dtype):  # The epilogue's activations give only the operands' dtype.
        y = activate(project(x, weight, bias, None, dtype, allows_tf32())[0], None, activation, 0.0, 0.0)
        y = y if residual is None else add(y, residual)
    else:
        y = project_activated(x, weight, bias, activation, may_run_backward(), allows_tf32())[0]
        y = to_dtype(y if residual is None else add(y, residual), dtype)
    return y.squeeze(-1) if is_vector else y
