"""Rules for the activations, torch's and ours. Their mathematics is traced from `ops/elementwise/curves.py`."""

from dataclasses import replace

from fastops.fusion.graph import register_dtype
from fastops.fusion.rules import RULES, Rule, add, mul, rule
from fastops.fusion.tracing import ALIASES, trace
from fastops.fusion.values import Builder, Operand, Value, unsupported
from fastops.ops.elementwise import activation, gate
from fastops.ops.elementwise.curves import CURVES


def _curve(b: Builder, name: str, x: Value, inplace: bool, alpha: Operand = 0.0, threshold: Operand = 0.0) -> Value:
    if inplace:
        raise unsupported(f"{name} with inplace=True")
    if name == "relu":
        return b.compute(lambda x: x.zero_where(x <= 0), x.dtype, x)
    if name in ("sigmoid", "tanh"):
        return RULES[name](b, x)
    if not x.dtype.is_floating_point:
        raise unsupported(f"{name} in {x.dtype}")
    value, derivative = trace(b, CURVES[name], [replace(x, dtype=register_dtype(x.dtype)), alpha, threshold])
    return b.compute(lambda value, *rest: value.apply("curve", *rest), x.dtype, value, x, derivative)


def _without_parameters(name: str) -> Rule:
    return lambda b, input, inplace=False: _curve(b, name, input, inplace)


@rule("leaky_relu")
def _leaky_relu(b: Builder, input: Value, negative_slope: Operand = 0.01, inplace: bool = False) -> Value:
    return _curve(b, "leaky_relu", input, inplace, negative_slope)


@rule("elu")
def _elu(b: Builder, input: Value, alpha: Operand = 1.0, inplace: bool = False) -> Value:
    return _curve(b, "elu", input, inplace, alpha)


@rule("gelu")
def _gelu(b: Builder, input: Value, approximate: str = "none") -> Value:
    return _curve(b, activation.gelu_name("gelu", approximate), input, False)


@rule("hardtanh")
def _hardtanh(
    b: Builder, input: Value, min_val: Operand = -1.0, max_val: Operand = 1.0, inplace: bool = False
) -> Value:
    if inplace:
        raise unsupported("hardtanh with inplace=True")
    return b.compute(
        lambda x, low, high: low.where(x <= low, high.where(x >= high, x)),
        input.dtype,
        input,
        min_val,
        max_val,
        exact=True,
    )


def _plus_bias(b: Builder, x: Value, bias: Value | None) -> Value:
    return x if bias is None else add(b, x, b.convert(bias, x.dtype))


@rule("softplus")
def _softplus(
    b: Builder, input: Value, beta: Operand = 1.0, threshold: Operand = 20.0, *, bias: Value | None = None
) -> Value:
    return _curve(b, "softplus", _plus_bias(b, b.value(b.autocast("softplus", input)), bias), False, beta, threshold)


@rule("fastops.activate")
def _activate(b: Builder, name: str, x: Value, bias: Value | None, inplace: bool, alpha: Operand) -> Value:
    return _curve(b, name, _plus_bias(b, x, bias), inplace, alpha)


@rule("fastops.gated")
def _gated(b: Builder, op: str, x: Value, up: Value | None, name: str) -> Value:
    if up is None:
        raise unsupported(f"{op} of a single tensor", "split it outside, and pass both halves")
    return mul(b, _curve(b, name, x, False), up)


RULES |= {name: _without_parameters(name) for name in ("relu", "relu6", "silu", "mish", "hardswish", "hardsigmoid")}
ALIASES |= {activation._activate: "fastops.activate", activation.softplus: "softplus", gate._gated: "fastops.gated"}
