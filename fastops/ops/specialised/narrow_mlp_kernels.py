"""The kernels of the narrow MLP. In their lists of parameters, each weight is followed by its bias, if it has one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.layout import empty_if
from fastops.ops.core.registry import kernel
from fastops.ops.elementwise.activation import ACTIVATIONS

MAX_LAYERS, MAX_WIDTH = 8, 128
_BLOCK_ROWS = 128  # kBlockRows in csrc/narrow_mlp/narrow_mlp.h

_NETWORK = "Tensor x, Tensor[] parameters, str activation"
BACKWARD_SCHEMA = (
    f"(Tensor grad, {_NETWORK}, bool wants_x, bool wants_parameters) -> (Tensor grad_x, Tensor grad_parameters)"
)


def weights_in(parameters: Sequence[Tensor]) -> list[Tensor]:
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


@kernel("narrow_mlp", BACKWARD_SCHEMA)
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


@kernel("narrow_mlp", f"(Tensor(a!)? grad_x, Tensor grad, {_NETWORK}) -> (Tensor hidden, Tensor grad_hidden)")
def narrow_mlp_backward_to_hidden(
    grad_x: MaybeTensor, grad: Tensor, x: Tensor, parameters: list[Tensor], activation: str
) -> tuple[Tensor, ...]:
    """For rows of a half type. Each hidden layer's values and the gradient of its product, both padded."""
    layers, grads = _run(x, parameters, activation)[1], [widen(grad)]
    for weight, (_, derivative) in zip(weights_in(parameters)[::-1], layers[::-1], strict=True):
        grads.append(_rounded(grads[-1] @ _rounded(weight, x) * derivative, x))
    if grad_x is not None:
        grad_x.copy_(grads[-1])
    stacks = [hidden for hidden, _ in layers[1:]], grads[-2:0:-1]
    margins = [(0, MAX_WIDTH - each.shape[1], 0, -len(x) % _BLOCK_ROWS) for each in stacks[0]]
    return tuple(torch.stack(list(map(pad, stack, margins))) for stack in stacks)


@narrow_mlp_backward_to_hidden.outputs
def _(grad_x: MaybeTensor, grad: Tensor, x: Tensor, parameters: list[Tensor], _: str) -> tuple[Tensor, ...]:
    rows = x.shape[0] + -x.shape[0] % _BLOCK_ROWS
    return tuple(x.new_empty(len(weights_in(parameters)) - 1, rows, MAX_WIDTH) for _ in range(2))


narrow_mlp_forward.outputs(lambda x, parameters, _: x.new_empty((*x.shape[:-1], parameters[-1].shape[0])))


@narrow_mlp_backward.outputs
def _(grad: Tensor, x: Tensor, parameters: list[Tensor], _: str, *wanted: bool) -> tuple[Tensor, Tensor]:
    count = sum(parameter.numel() for parameter in parameters)
    return empty_if(wanted[0], x, x.shape), empty_if(wanted[1], parameters[0], (count,))


def _flops(x: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum(weight.numel() for weight in weights)


def _backward_flops(grad: Tensor, x: Tensor, parameters: list[Tensor], _: str, wants_x: bool, wants_rest: bool) -> int:
    """What separate layers would take. Running forward again is a choice, so it does not count."""
    weights = weights_in(parameters)
    return _flops(x, weights if wants_x else weights[1:]) + wants_rest * _flops(x, weights)


narrow_mlp_forward.cost = Cost(flops=lambda x, parameters, _: _flops(x, weights_in(parameters)))
narrow_mlp_backward.cost = Cost(flops=_backward_flops)
narrow_mlp_backward_to_hidden.cost = Cost(
    flops=lambda grad_x, grad, x, parameters, _: _flops(x, weights_in(parameters)[grad_x is None :]), operand=1
)
