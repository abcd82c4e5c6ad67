"""Gated activations, on two tensors or on the halves of one."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from fastops.ops.core.checks import check_dtype, check_floats, check_shape, shape_error
from fastops.ops.core.dtypes import widen
from fastops.ops.core.layout import empty_like
from fastops.ops.core.registry import kernel
from fastops.ops.elementwise.activation import gelu_name
from fastops.ops.elementwise.curves import CURVES


def _split(x: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    return x.tensor_split(2, -1) if up is None else (x, up)


@kernel("elementwise", "(Tensor x, Tensor? up, str name) -> Tensor")
def gated_activation(x: Tensor, up: Tensor | None, name: str) -> Tensor:
    gate, factor = _split(x, up)
    return CURVES[name](widen(gate))[0] * factor


@kernel("elementwise", "(Tensor grad, Tensor x, Tensor? up, str name) -> (Tensor, Tensor)")
def gated_activation_backward(grad: Tensor, x: Tensor, up: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
    gate, factor = _split(x, up)
    value, derivative = CURVES[name](widen(gate))
    grad_gate, grad_up = derivative * factor * grad, value * grad
    return torch.cat([grad_gate, grad_up], -1) if up is None else grad_gate, grad_up


gated_activation.outputs(
    lambda x, up, name: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)) if up is None else empty_like(x)
)
gated_activation_backward.outputs(
    lambda grad, x, up, name: (empty_like(x), x.new_empty(0) if up is None else empty_like(x))
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)


@gated_activation.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return gated_activation_backward(grad, *ctx.saved_tensors, ctx.activation)


def _gated(op: str, gate: Tensor, up: Tensor | None, name: str) -> Tensor:
    if isinstance(gate, Proxy):  # as under fastops.fuse
        return gate.tracer.create_proxy("call_function", _gated, (op, gate, up, name), {})
    check_floats(op, gate=gate, up=up)
    if up is not None:
        check_dtype(op, "up", up.dtype, gate.dtype)
        check_shape(op, "up", up, gate.shape)
    elif gate.dim() == 0 or gate.shape[-1] % 2 != 0:
        raise shape_error(op, "gate", gate, "an even last dimension, since there is no up")
    return gated_activation(gate, up, name)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. A single tensor holds both: gate, then up, along its last dimension."""
    return _gated("swiglu", gate, up, "silu")


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`gelu(gate, approximate) * up`. A single tensor holds both: gate, then up, along its last dimension."""
    return _gated("geglu", gate, up, gelu_name("geglu", approximate))
