"""Activations, plain and gated."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastops.ops.checks import check_choice, check_dtype, check_floats, check_shape
from fastops.ops.dtypes import widen
from fastops.ops.layout import empty_like
from fastops.ops.registry import kernel


def _relu(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.relu(), (~(x <= 0)).to(x.dtype)


def _gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    cumulative = (1 + torch.erf(x / math.sqrt(2))) / 2
    return x * cumulative, cumulative + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh(x: Tensor) -> tuple[Tensor, Tensor]:
    linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    gate = torch.sigmoid(x * (linear + cubic * x * x))
    return x * gate, gate + x * gate * (1 - gate) * (linear + 3 * cubic * x * x)


def _silu(x: Tensor) -> tuple[Tensor, Tensor]:
    gate = torch.sigmoid(x)
    return x * gate, gate + x * gate * (1 - gate)


# Each gives its value and its derivative.
ACTIVATIONS: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "relu": _relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
}


@kernel("elementwise", "(Tensor x, str name) -> Tensor")
def activation(x: Tensor, name: str) -> Tensor:
    return ACTIVATIONS[name](widen(x))[0]


@kernel("elementwise", "(Tensor grad, Tensor x, str name) -> Tensor")
def activation_backward(grad: Tensor, x: Tensor, name: str) -> Tensor:
    return grad * ACTIVATIONS[name](widen(x))[1]


@kernel("elementwise", "(Tensor gate, Tensor up, str name) -> Tensor")
def gated_activation(gate: Tensor, up: Tensor, name: str) -> Tensor:
    return ACTIVATIONS[name](widen(gate))[0] * up


@kernel("elementwise", "(Tensor grad, Tensor gate, Tensor up, str name) -> (Tensor, Tensor)")
def gated_activation_backward(grad: Tensor, gate: Tensor, up: Tensor, name: str) -> tuple[Tensor, Tensor]:
    value, slope = ACTIVATIONS[name](widen(gate))
    return slope * up * grad, value * grad


activation.outputs(lambda x, name: empty_like(x))
activation_backward.outputs(lambda grad, x, name: empty_like(x))
gated_activation.outputs(lambda gate, up, name: empty_like(gate))
gated_activation_backward.outputs(lambda grad, gate, up, name: (empty_like(gate), empty_like(gate)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)


@activation.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (activation_backward(grad, *ctx.saved_tensors, ctx.activation),)


@gated_activation.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return gated_activation_backward(grad, *ctx.saved_tensors, ctx.activation)


def _gelu_name(op: str, approximate: str) -> str:
    check_choice(op, "approximate", approximate, ("none", "tanh"))
    return "gelu" if approximate == "none" else "gelu_tanh"


def _gated(op: str, gate: Tensor, up: Tensor, name: str) -> Tensor:
    check_floats(op, gate=gate, up=up)
    check_dtype(op, "up", up.dtype, gate.dtype)
    check_shape(op, "up", up, gate.shape)
    return gated_activation(gate, up, name)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """As `torch.nn.functional.gelu`."""
    check_floats("gelu", input=input)
    return activation(input, _gelu_name("gelu", approximate))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return _gated("swiglu", gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(gate, approximate) * up`."""
    return _gated("geglu", gate, up, _gelu_name("geglu", approximate))
