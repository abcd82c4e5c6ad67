"""The mathematics of the activations. Each function gives the value and the derivative.

Autograd may differentiate either. So each kink is on one side of a `where`, and no branch that is not taken overflows.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


def _clamped(x: Tensor, high: float) -> Tensor:
    return torch.where(x <= 0, 0, torch.where(x >= high, high, x))


def log1p_exp(x: Tensor) -> Tensor:
    return x.relu() + torch.where(x > 0, -x, x).exp().log1p()


def _relu(x: Tensor, *_: float) -> Pair:
    return x.relu(), (~(x <= 0)).to(x.dtype)


def _relu2(x: Tensor, *_: float) -> Pair:
    return x.relu().square(), 2 * x.relu()


def _relu6(x: Tensor, *_: float) -> Pair:
    return _clamped(x, 6), (~((x <= 0) | (x >= 6))).to(x.dtype)


def _leaky_relu(x: Tensor, negative_slope: float, *_: float) -> Pair:
    derivative = torch.full_like(x, negative_slope).masked_fill(x > 0, 1)
    return x * derivative, derivative


def _elu(x: Tensor, alpha: float, *_: float) -> Pair:
    negative = torch.where(x >= 0, 0, x)
    value = torch.where(x > 0, x, alpha * torch.where(x == 0, x, negative.expm1()))  # straight at 0, as torch's is
    return value, torch.where(x > 0, 1, alpha * negative.exp())


def _gelu(x: Tensor, *_: float) -> Pair:
    cumulative = (1 + torch.erf(x / math.sqrt(2))) / 2
    return x * cumulative, cumulative + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh(x: Tensor, *_: float) -> Pair:
    linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    z = x * (linear + cubic * x * x)
    gate = z.sigmoid()
    return x * gate, gate + x * gate * (-z).sigmoid() * (linear + 3 * cubic * x * x)  # 1 - gate would cancel.


def _silu(x: Tensor, *_: float) -> Pair:
    gate = torch.sigmoid(x)
    return x * gate, gate + x * gate * (1 - gate)


def _softplus(x: Tensor, beta: float, threshold: float) -> Pair:
    z = beta * x
    smooth = log1p_exp(z) / beta
    return torch.where(z > threshold, x, smooth), torch.where(z > threshold, 1, z.sigmoid())


def _mish(x: Tensor, *_: float) -> Pair:
    gate = _softplus(x, 1, math.inf)[0].tanh()
    return x * gate, gate + x * x.sigmoid() * (1 - gate * gate)


def _sigmoid(x: Tensor, *_: float) -> Pair:
    return x.sigmoid(), x.sigmoid() * (-x).sigmoid()


def _tanh(x: Tensor, *_: float) -> Pair:
    return x.tanh(), 4 * _sigmoid(2 * x)[1]


def _hardsigmoid(x: Tensor, *_: float) -> Pair:
    return _clamped(x + 3, 6) / 6, (x.abs() < 3).to(x.dtype) / 6


def _hardswish(x: Tensor, *_: float) -> Pair:
    return x * _hardsigmoid(x)[0], torch.where(x <= -3, 0, torch.where(x >= 3, 1, x / 3 + 0.5))


CURVES: dict[str, Callable[..., Pair]] = {
    "relu": _relu,
    "relu2": _relu2,
    "relu6": _relu6,
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
    "mish": _mish,
    "softplus": _softplus,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "hardswish": _hardswish,
    "hardsigmoid": _hardsigmoid,
    # These give the derivative from an output, which is what torch keeps.
    "sigmoid_output": lambda y, *_: (y, y * (1 - y)),
    "tanh_output": lambda y, *_: (y, (1 - y) * (1 + y)),
}
