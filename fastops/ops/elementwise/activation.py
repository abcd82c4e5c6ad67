"""Activations. Each takes a `bias`, which is added first, in the same pass."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from fastops.ops.core.checks import (
    check_broadcasts_to,
    check_choice,
    check_floats,
    check_mixable,
    complaint,
    is_ordinary,
)
from fastops.ops.core.copy import cast_op, to_dtype
from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import result_dtype, widen
from fastops.ops.core.in_place import in_place
from fastops.ops.core.layout import empty_like, in_memory_order
from fastops.ops.core.registry import kernel
from fastops.ops.elementwise.curves import CURVES
from fastops.ops.rows.reduce import sum_to

# Those that a GEMM's epilogue has too.
ACTIVATIONS = {name: CURVES[name] for name in ("relu", "relu2", "gelu", "gelu_tanh", "silu")}

# As in torch, these keep their output, which the next layer keeps anyway. Their input may then be overwritten.
_DERIVATIVE_FROM_OUTPUT = {"relu": "relu", "sigmoid": "sigmoid_output", "tanh": "tanh_output"}

_CURVE_SCHEMA = "str name, float alpha, float threshold"


def _evaluate(x: Tensor, bias: Tensor | None, name: str, *parameters: float) -> tuple[Tensor, Tensor]:
    return CURVES[name](widen(x) if bias is None else widen(x) + widen(bias), *parameters)


@kernel("elementwise", f"(Tensor x, Tensor? bias, {_CURVE_SCHEMA}) -> Tensor")
def activation(x: Tensor, bias: Tensor | None, *curve: Any) -> Tensor:
    return _evaluate(x, bias, *curve)[0]


@kernel("elementwise", f"(Tensor(a!) x, {_CURVE_SCHEMA}) -> ()")
def activate_in_place(x: Tensor, *curve: Any) -> None:
    x.copy_(_evaluate(x, None, *curve)[0])


activate_in_place.cost = Cost(argument_bytes=lambda x, *_: 2 * bytes_of(x))


@kernel("elementwise", f"(Tensor grad, Tensor x, Tensor? bias, {_CURVE_SCHEMA}) -> Tensor")
def activation_backward(grad: Tensor, x: Tensor, bias: Tensor | None, *curve: Any) -> Tensor:
    derivative = _evaluate(x, bias, *curve)[1]
    return torch.where(derivative == 0, 0, grad * derivative)


activation.outputs(lambda x, *_: empty_like(x))
activation_backward.outputs(lambda grad, x, *_: empty_like(x))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, name, alpha, threshold = inputs
    ctx.settings = None if bias is None else bias.shape, _DERIVATIVE_FROM_OUTPUT.get(name, name), alpha, threshold
    if name in _DERIVATIVE_FROM_OUTPUT:
        x, bias = output, None
    ctx.save_for_backward(x, bias)


@activation.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    bias_shape, *curve = ctx.settings
    grad_x = activation_backward(grad, *ctx.saved_tensors, *curve)
    return grad_x, sum_to(grad_x, bias_shape, grad_x.dtype) if ctx.needs_input_grad[1] else None


def _overwrite(op: str, x: Tensor, curve: tuple[str, float, float]) -> Tensor:
    name, alpha, _ = curve
    output_tells_derivative = name in ("relu", "relu6", "leaky_relu") and alpha >= 0
    keeps_input = x.requires_grad and torch.is_grad_enabled() and not output_tells_derivative
    return in_place(
        op,
        x,
        lambda x: activation(x, None, *curve),
        lambda x: activate_in_place(x, *curve),
        (lambda x: cast_op(x, x.dtype, False)) if keeps_input else None,
        lambda grad, at: activation_backward(grad, at, None, *curve),
    )


def _activate(
    op: str,
    x: Tensor,
    bias: Tensor | None,
    inplace: bool = False,
    alpha: float = 0.0,
    threshold: float = 0.0,
    name: str | None = None,
) -> Tensor:
    if bias is None and not inplace and is_ordinary(x):
        return activation(x, None, name or op, alpha, threshold)
    if isinstance(x, Proxy):  # as under fastops.fuse
        return x.tracer.create_proxy("call_function", _activate, (name or op, x, bias, inplace, alpha), {})
    check_floats(op, input=x, bias=bias)
    curve = (name or op, alpha, threshold)
    if bias is None:
        return _overwrite(op, x, curve) if inplace else in_memory_order(lambda x: activation(x, None, *curve), x)
    if inplace:
        raise ValueError(complaint(op, "inplace", inplace, "False, since there is a bias"))
    check_mixable(op, "the dtype of bias", bias.dtype, x.dtype)
    check_broadcasts_to(op, "bias", bias, x.shape)
    return activation(x, to_dtype(bias, x.dtype), *curve)


def gelu_name(op: str, approximate: str) -> str:
    if approximate == "none":
        return "gelu"
    check_choice(op, "approximate", approximate, ("none", "tanh"))
    return "gelu_tanh"


def relu(input: Tensor, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.relu`."""
    return _activate("relu", input, bias, inplace)


def relu2(input: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """`relu(input) ** 2`, in the input's dtype under autocast too."""
    return _activate("relu2", input, bias)


def relu6(input: Tensor, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.relu6`."""
    return _activate("relu6", input, bias, inplace)


def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, bias: Tensor | None = None
) -> Tensor:
    """As `torch.nn.functional.leaky_relu`."""
    return _activate("leaky_relu", input, bias, inplace, negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.elu`."""
    return _activate("elu", input, bias, inplace, alpha)


def gelu(input: Tensor, approximate: str = "none", *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.gelu`."""
    return _activate("gelu", input, bias, name=gelu_name("gelu", approximate))


def silu(input: Tensor, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.silu`."""
    return _activate("silu", input, bias, inplace)


def mish(input: Tensor, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.mish`."""
    return _activate("mish", input, bias, inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.softplus`."""
    if isinstance(input, Proxy):
        return input.tracer.create_proxy("call_function", softplus, (input, beta, threshold), {"bias": bias})
    check_floats("softplus", input=input)
    if beta == 0:
        raise ValueError(complaint("softplus", "beta", beta, "any other number"))
    x = to_dtype(input, result_dtype("layer_norm", input))  # Autocast treats the two alike.
    return _activate("softplus", x, bias, alpha=beta, threshold=threshold)


def sigmoid(input: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.sigmoid`."""
    return _activate("sigmoid", input, bias)


def tanh(input: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.tanh`."""
    return _activate("tanh", input, bias)


def hardswish(input: Tensor, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.hardswish`."""
    return _activate("hardswish", input, bias, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.hardsigmoid`."""
    return _activate("hardsigmoid", input, bias, inplace)
