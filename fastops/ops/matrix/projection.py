"""The kernels behind linear and the MLPs: x @ weight.T with each epilogue, and one backward for them all.

A weight whose dtype differs from that of x, as under autocast, is rounded first, and the copy is returned for
backward. Its gradient then leaves the GEMM in the weight's own dtype, with no cast.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.checks import check_dtype, check_shape, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, accumulator, matmul_dtype, widen
from fastops.ops.core.layout import empty_if, empty_like, optional_output
from fastops.ops.core.registry import kernel
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.matrix.gemm import allows_tf32


def _affine(x: Tensor, weight: Tensor, bias: MaybeTensor = None) -> Tensor:
    return widen(x) @ widen(weight.to(x.dtype)).T + (0 if bias is None else bias)


def _result(x: Tensor, weight: Tensor, wanted: bool = True, dtype: torch.dtype | None = None) -> Tensor:
    return empty_if(wanted, x, (*x.shape[:-1], weight.shape[0]), dtype)


def _rounded(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(0) if weight.dtype == x.dtype else empty_like(weight, x.dtype)


@kernel(
    "gemm",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, ScalarType dtype, bool tf32)"
    " -> (Tensor y, Tensor rounded)",
)
def project(x: Tensor, weight: Tensor, bias: MaybeTensor, residual: MaybeTensor, *_: Any) -> tuple[Tensor, ...]:
    return _affine(x, weight, bias) + (0 if residual is None else residual), weight


@kernel(
    "gemm",
    "(Tensor x, Tensor weight, Tensor? bias, str activation, bool keep, bool tf32)"
    " -> (Tensor y, Tensor rounded, Tensor slope)",
)
def project_activated(x: Tensor, weight: Tensor, bias: MaybeTensor, activation: str, *_: Any) -> tuple[Tensor, ...]:
    value, slope = ACTIVATIONS[activation](_affine(x, weight, bias))
    return value, weight, slope


@kernel(
    "gemm",
    "(Tensor x, Tensor w_gate, Tensor w_up, str activation, bool keep, bool tf32)"
    " -> (Tensor y, Tensor rounded_gate, Tensor rounded_up, Tensor gate_slope, Tensor up_slope)",
)
def project_gated(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str, *_: Any) -> tuple[Tensor, ...]:
    (value, slope), up = ACTIVATIONS[activation](_affine(x, w_gate)), _affine(x, w_up)
    return value * up, w_gate, w_up, slope * up, value


project.outputs(lambda x, w, bias, residual, dtype, tf32: (_result(x, w, dtype=dtype), _rounded(x, w)))
project_activated.outputs(lambda x, w, bias, name, keep, tf32: (_result(x, w), _rounded(x, w), _result(x, w, keep)))


@project_gated.outputs
def _(x: Tensor, gate: Tensor, up: Tensor, activation: str, keep: bool, tf32: bool) -> tuple[Tensor, ...]:
    return _result(x, up), _rounded(x, gate), _rounded(x, up), _result(x, up, keep), _result(x, up, keep)


@kernel(
    "gemm",
    "(Tensor grad, Tensor? x, Tensor? weight, ScalarType? weight_dtype, ScalarType? bias_dtype,"
    " Tensor? slope, Tensor? second_slope, Tensor? addend, bool tf32)"
    " -> (Tensor grad_x, Tensor second_grad_x, Tensor grad_weight, Tensor grad_bias)",
)
def project_backward(grad: Tensor, x: MaybeTensor, weight: MaybeTensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    *slopes, addend = rest[2:5]
    count = math.prod(grad.shape[:-1])
    rows = widen(grad).reshape(count, grad.shape[-1])
    of_x: list[MaybeTensor] = [None, None]
    if weight is not None:
        z = widen(grad) @ widen(weight) + (0 if addend is None else addend)
        of_x = [z if slope is None else z * slope for slope in slopes]
    return *of_x, None if x is None else rows.T @ widen(x).reshape(count, x.shape[-1]), rows.sum(0)


def _empty_parameter_gradients(grad: Tensor, x: MaybeTensor, *dtypes: torch.dtype | None) -> list[Tensor]:
    shapes = ((grad.shape[-1], 0 if x is None else x.shape[-1]), grad.shape[-1:])
    return [optional_output(grad, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


@project_backward.outputs
def _(grad: Tensor, x: MaybeTensor, weight: MaybeTensor, *rest: Any) -> tuple[Tensor, ...]:
    weight_dtype, bias_dtype, _, second_slope = rest[:4]
    x_shape = () if weight is None else (*grad.shape[:-1], weight.shape[1])
    return (
        empty_if(weight is not None, grad, x_shape),
        empty_if(second_slope is not None, grad, x_shape),
        *_empty_parameter_gradients(grad, x, weight_dtype, bias_dtype),
    )


@kernel(
    "gemm",
    "(Tensor grad, Tensor x, Tensor other_grad, Tensor other_x, ScalarType weight_dtype, ScalarType? bias_dtype,"
    " bool tf32) -> (Tensor grad_weight, Tensor grad_bias, Tensor other_grad_weight, Tensor other_grad_bias)",
)
def parameter_gradients(*arguments: Any) -> tuple[MaybeTensor, ...]:
    """Of two layers, whose products then share the GPU."""
    layers = (arguments[:2], arguments[2:4])
    return tuple(result for layer in layers for result in project_backward.body(*layer, *[None] * 6)[2:])


@parameter_gradients.outputs
def _(*arguments: Any) -> tuple[Tensor, ...]:
    layers, dtypes = (arguments[:2], arguments[2:4]), arguments[4:6]
    return tuple(result for layer in layers for result in _empty_parameter_gradients(*layer, *dtypes))


def _backward_flops(grad: Tensor, x: MaybeTensor, weight: MaybeTensor, *_: Any) -> int:
    return sum(2 * grad.numel() * operand.shape[-1] for operand in (x, weight) if operand is not None)


project.cost = project_activated.cost = Cost(flops=lambda x, weight, *_: 2 * x.numel() * weight.shape[0])
project_gated.cost = Cost(flops=lambda x, w_gate, *_: 4 * x.numel() * w_gate.shape[0])
project_backward.cost = Cost(flops=_backward_flops)
parameter_gradients.cost = Cost(flops=lambda *of: _backward_flops(*of[:2], None) + _backward_flops(*of[2:4], None))


class Wanted(NamedTuple):
    """The dtypes of the gradients that a layer's parameters need; None for no gradient."""

    weight: torch.dtype | None
    bias: torch.dtype | None = None


def operand(weight: Tensor, rounded: Tensor) -> Tensor:
    """Whichever of the two was multiplied."""
    return rounded if rounded.dim() == 2 else weight


def layer_gradients(
    grad: Tensor,
    x: MaybeTensor,
    weight: MaybeTensor,
    wanted: Wanted,
    *,
    slopes: tuple[MaybeTensor, MaybeTensor] = (None, None),
    addend: MaybeTensor = None,
) -> tuple[Tensor, ...]:
    """`project_backward`. `x` is given if the weight's gradient is wanted, and `weight` if that of x is."""
    dtype = wanted.weight
    if dtype is None or dtype in (grad.dtype, torch.float32):
        return project_backward(grad, None if dtype is None else x, weight, *wanted, *slopes, addend, allows_tf32())
    # A weight in one half type, under autocast to the other.
    *of_x, of_weight, of_bias = project_backward(
        grad, x, weight, accumulator(dtype), wanted.bias, *slopes, addend, allows_tf32()
    )
    return *of_x, to_dtype(of_weight, dtype), of_bias


def check_layer(
    op: str, names: tuple[str, str], weight: Tensor, bias: MaybeTensor, width: int, dtype: torch.dtype
) -> None:
    """Checks a layer that takes `width` features in `dtype`."""
    if weight.dim() != 2 or weight.shape[1] != width:
        raise shape_error(op, names[0], weight, f"[out_features, {width}]")
    if weight.dtype != dtype:
        check_dtype(op, names[0], matmul_dtype(weight), dtype)
    if bias is not None:
        check_shape(op, names[1], bias, (weight.shape[0],))
        if bias.dtype != weight.dtype:
            check_dtype(op, names[1], matmul_dtype(bias), dtype)
