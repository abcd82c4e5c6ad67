"""The operations of the graph: for each, its CUDA C, its PyTorch and its derivative."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastops.fusion.graph import Expr

Gradients = Sequence[Expr | None]


@dataclass(frozen=True)
class Primitive:
    code: str  # with {0}, {1}, ... for the operands
    plain: Callable[..., Tensor]
    # From the result's gradient, the result and the operands, to the operands' gradients.
    backward: Callable[..., Gradients] | None = None


def _function(name: str, backward: Callable[[Expr, Expr, Expr], Expr]) -> Primitive:
    return Primitive(name + "({0})", getattr(torch, name), lambda g, y, x: [backward(g, y, x)])


def _flat(g: Expr, y: Expr, x: Expr) -> Expr:
    return g.like(0)


def _bell(x: Expr) -> Expr:
    return (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))


def _pow_backward(g: Expr, y: Expr, base: Expr, exponent: Expr) -> Gradients:
    lower = exponent - 1 if exponent.constant is None else exponent.like(exponent.constant - 1)
    return [
        (g * (exponent * base.apply("pow", lower))).zero_where(exponent.apply("eq", 0)),
        g * (y * base.apply("log")).zero_where(base.apply("eq", 0) & (exponent >= 0)),
    ]


def _atan2_backward(g: Expr, y: Expr, a: Expr, b: Expr) -> Gradients:
    square = a * a + b * b
    scaled = (g / square).zero_where(square.apply("eq", 0))
    return scaled * b, -(scaled * a)


def _share_ties(g: Expr, first_loses: Expr, second_loses: Expr, a: Expr, b: Expr) -> Gradients:
    share = (g * 0.5).where(a.apply("eq", b), g)
    return share.zero_where(first_loses), share.zero_where(second_loses)


_FUNCTIONS: dict[str, Callable[[Expr, Expr, Expr], Expr]] = {
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * y * math.log(2),
    "expm1": lambda g, y, x: g * x.apply("exp"),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (x + 1),
    "sqrt": lambda g, y, x: g / (y * 2),
    "rsqrt": lambda g, y, x: g * -0.5 * (y * y * y),
    "sin": lambda g, y, x: g * x.apply("cos"),
    "cos": lambda g, y, x: -(g * x.apply("sin")),
    "tan": lambda g, y, x: g * (y * y + 1),
    "asin": lambda g, y, x: g * ((1 - x) * (x + 1)).apply("rsqrt"),
    "acos": lambda g, y, x: -(g * ((1 - x) * (x + 1)).apply("rsqrt")),
    "atan": lambda g, y, x: g / (x * x + 1),
    "sinh": lambda g, y, x: g * x.apply("cosh"),
    "cosh": lambda g, y, x: g * x.apply("sinh"),
    "tanh": lambda g, y, x: g * ((1 - y) * (y + 1)),
    "asinh": lambda g, y, x: g * (x * x + 1).apply("rsqrt"),
    "acosh": lambda g, y, x: g * ((x - 1) * (x + 1)).apply("rsqrt"),
    "atanh": lambda g, y, x: g / ((1 - x) * (x + 1)),
    "erf": lambda g, y, x: g * _bell(x),
    "erfc": lambda g, y, x: -(g * _bell(x)),
    "sigmoid": lambda g, y, x: g * (1 - y) * y,
}
REAL_FUNCTIONS = tuple(_FUNCTIONS)

PRIMITIVES = {
    **{name: _function(name, backward) for name, backward in _FUNCTIONS.items()},
    **{name: _function(name, _flat) for name in ("floor", "ceil", "trunc", "sign")},
    "sin": Primitive("sine({0})", torch.sin, lambda g, y, x: [_FUNCTIONS["sin"](g, y, x)]),
    "round": Primitive("rint({0})", torch.round, lambda g, y, x: [g.like(0)]),
    "abs": Primitive("magnitude({0})", torch.abs, lambda g, y, x: [g * x.apply("sign")]),
    "neg": Primitive("-{0}", torch.neg, lambda g, y, x: [-g]),
    "add": Primitive("{0} + {1}", torch.add, lambda g, y, a, b: (g, g)),
    "sub": Primitive("{0} - {1}", torch.sub, lambda g, y, a, b: (g, -g)),
    "mul": Primitive("{0} * {1}", torch.mul, lambda g, y, a, b: (g * b, g * a)),
    "div": Primitive("{0} / {1}", torch.div, lambda g, y, a, b: (g / b, -(g * (y / b)))),
    "fmod": Primitive("fmod({0}, {1})", torch.fmod, lambda g, y, a, b: (g, -(g * ((a - y) / b).apply("round")))),
    "pow": Primitive("pow({0}, {1})", torch.pow, _pow_backward),
    "atan2": Primitive("atan2({0}, {1})", torch.atan2, _atan2_backward),
    "maximum": Primitive("maximum({0}, {1})", torch.maximum, lambda g, y, a, b: _share_ties(g, a < b, a > b, a, b)),
    "minimum": Primitive("minimum({0}, {1})", torch.minimum, lambda g, y, a, b: _share_ties(g, a > b, a < b, a, b)),
    # The halves of clamp. On a tie, the bound gets none of the gradient.
    "at_least": Primitive(
        "maximum({0}, {1})", torch.maximum, lambda g, y, x, low: (g.where(x >= low, 0), g.where(x < low, 0))
    ),
    "at_most": Primitive(
        "minimum({0}, {1})", torch.minimum, lambda g, y, x, high: (g.where(x <= high, 0), g.where(x > high, 0))
    ),
    "where": Primitive("{0} ? {1} : {2}", torch.where, lambda g, y, c, a, b: (None, g.where(c, 0), g.zero_where(c))),
    "lt": Primitive("{0} < {1}", torch.lt),
    "le": Primitive("{0} <= {1}", torch.le),
    "eq": Primitive("{0} == {1}", torch.eq),
    "ne": Primitive("{0} != {1}", torch.ne),
    "and": Primitive("{0} & {1}", torch.bitwise_and),
    "or": Primitive("{0} | {1}", torch.bitwise_or),
    "xor": Primitive("{0} ^ {1}", torch.bitwise_xor),
    # Every node's value is converted to its dtype, which leaves a cast nothing else to do.
    "cast": Primitive("{0}", lambda x: x, lambda g, y, x: [g]),
    "detach": Primitive("{0}", lambda x: x),
    # (value, x, derivative): a function of x that states its own derivative.
    "curve": Primitive(
        "{0}",
        lambda value, x, derivative: value,
        lambda g, y, value, x, derivative: (None, (g * derivative).zero_where(derivative.apply("eq", 0)), None),
    ),
}
