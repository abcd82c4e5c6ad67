"""A narrow MLP in one kernel. Backward runs the layers again, so no activation is ever stored."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_dense, check_floats, check_layer, complaint, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype, widen
from fastops.ops.core.layout import empty_if
from fastops.ops.core.registry import composite, kernel
from fastops.ops.elementwise.activation import ACTIVATIONS

MAX_LAYERS, MAX_WIDTH = 8, 128

# In a kernel's list of parameters, each weight is followed by its bias, if it has one.
_NETWORK = "Tensor x, Tensor[] parameters, str activation"
_NAMES = [f"{kind}{layer + 1}" for layer in range(MAX_LAYERS) for kind in "wb"]


def _weights(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.dim() == 2]


def _rounded(values: Tensor, like: Tensor) -> Tensor:
    return widen(values.to(like.dtype))


def _run(x: Tensor, parameters: list[Tensor], activation: str) -> tuple[Tensor, list[tuple[Tensor, Any]]]:
    """The result, and for each layer its input and the derivative of the activation that gave it."""
    z, layers = widen(x).reshape(-1, x.shape[-1]), list[tuple[Tensor, Any]]()
    for parameter in parameters:
        if parameter.dim() == 2:
            hidden, derivative = ACTIVATIONS[activation](_rounded(z, x)) if layers else (z, 1)
            layers.append((_rounded(hidden, x), derivative))
            z = layers[-1][0] @ _rounded(parameter, x).T
        else:
            z = z + _rounded(parameter, x)
    return z.view(*x.shape[:-1], z.shape[-1]), layers


@kernel("narrow_mlp", f"({_NETWORK}) -> Tensor")
def narrow_mlp_forward(x: Tensor, parameters: list[Tensor], activation: str) -> Tensor:
    return _run(x, parameters, activation)[0]


@kernel(
    "narrow_mlp",
    f"(Tensor grad, {_NETWORK}, bool wants_x, bool wants_parameters) -> (Tensor grad_x, Tensor grad_parameters)",
)
def narrow_mlp_backward(
    grad: Tensor, x: Tensor, parameters: list[Tensor], activation: str, *_: bool
) -> tuple[Tensor, ...]:
    layers, grad, grads = _run(x, parameters, activation)[1], widen(grad).reshape(-1, grad.shape[-1]), []
    for parameter in reversed(parameters):
        if parameter.dim() == 2:
            hidden, derivative = layers.pop()
            grads.append((grad.T @ hidden).flatten())
            grad = _rounded(grad @ _rounded(parameter, x) * derivative, x)
        else:
            grads.append(grad.sum(0))
    return grad.view(x.shape), torch.cat(grads[::-1])


narrow_mlp_forward.outputs(lambda x, parameters, _: x.new_empty((*x.shape[:-1], parameters[-1].shape[0])))


@narrow_mlp_backward.outputs
def _(grad: Tensor, x: Tensor, parameters: list[Tensor], _: str, *wanted: bool) -> tuple[Tensor, Tensor]:
    count = sum(parameter.numel() for parameter in parameters)
    return empty_if(wanted[0], x, x.shape), empty_if(wanted[1], parameters[0], (count,))


def _flops(x: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum(weight.numel() for weight in weights)


def _backward_flops(grad: Tensor, x: Tensor, parameters: list[Tensor], _: str, wants_x: bool, wants_rest: bool) -> int:
    """What separate layers would take. Running forward again is a choice, so it does not count."""
    weights = _weights(parameters)
    return _flops(x, weights if wants_x else weights[1:]) + wants_rest * _flops(x, weights)


narrow_mlp_forward.cost = Cost(flops=lambda x, parameters, _: _flops(x, _weights(parameters)))
narrow_mlp_backward.cost = Cost(flops=_backward_flops)


# A Function does not look into lists, so every parameter has an argument of its own.
@composite(f"(Tensor x, str activation, {', '.join(f'Tensor? {name}' for name in _NAMES)}) -> Tensor")
def narrow_mlp_op(x: Tensor, activation: str, *slots: MaybeTensor) -> Tensor:
    return narrow_mlp_forward(x, [parameter for parameter in slots if parameter is not None], activation)


narrow_mlp_op.outputs(narrow_mlp_op.body)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.activation, *slots = inputs
    ctx.save_for_backward(x, *slots)


@narrow_mlp_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
    (x, *slots), (wants_x, _, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
    parameters = [parameter for parameter in slots if parameter is not None]
    grad_x, flat = narrow_mlp_backward(grad, x, parameters, ctx.activation, wants_x, any(wanted))
    if not any(wanted):
        return (grad_x,)
    pieces = iter(flat.split([parameter.numel() for parameter in parameters]))
    return grad_x, None, *[None if slot is None else next(pieces).view(slot.shape) for slot in slots]


def narrow_mlp(x: Tensor, *parameters: MaybeTensor, activation: str = "relu") -> Tensor:
    """Linear layers `w1, b1, w2, b2, ...`, with `activation` between them. Any bias may be `None`.

    There are at most 8 layers, and every width is at most 128.
    """
    op = "narrow_mlp"
    if len(parameters) % 2 or not 0 < len(parameters) <= len(_NAMES):
        accepted = f"a weight, and a bias or None, for each of 1 to {MAX_LAYERS} layers"
        raise ValueError(complaint(op, "the number of parameters", len(parameters), accepted))
    slots: dict[str, Any] = dict(zip(_NAMES, parameters, strict=False))
    check_floats(op, x=x, **slots)
    check_choice(op, "activation", activation, ACTIVATIONS)
    if x.dim() == 0 or not 0 < x.shape[-1] <= MAX_WIDTH:
        raise shape_error(op, "x", x, f"[..., features], with 1 to {MAX_WIDTH} features")
    width, dtype = x.shape[-1], matmul_dtype(x)
    for place in range(0, len(parameters), 2):
        names = _NAMES[place], _NAMES[place + 1]
        weight = check_dense(op, names[0], slots[names[0]], None)
        check_layer(op, names, weight, slots[names[1]], width, dtype)
        width = weight.shape[0]
        if not 0 < width <= MAX_WIDTH:
            raise shape_error(op, names[0], weight, f"1 to {MAX_WIDTH} output features")
    for name, parameter in slots.items():
        if parameter is not None and parameter.dtype != slots["w1"].dtype:
            raise TypeError(complaint(op, f"the dtype of {name}", parameter.dtype, f"{slots['w1'].dtype}, like w1's"))
    return narrow_mlp_op(to_dtype(x, dtype), activation, *parameters, *[None] * (len(_NAMES) - len(parameters)))
