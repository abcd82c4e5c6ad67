"""Torch's operations in terms of the primitives. Each rule takes a builder, then the arguments of its namesake."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fastops.fusion.graph import Expr
from fastops.fusion.primitives import REAL_FUNCTIONS
from fastops.fusion.values import Builder, Operand, Value, unsupported

Rule = Callable[..., Value]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _primitive(op: str) -> Callable[..., Expr]:
    return lambda first, *others: first.apply(op, *others)


def _numeric(b: Builder, op: str, *operands: Operand) -> torch.dtype:
    if (dtype := b.promote(*operands)) == torch.bool:
        raise unsupported(f"{op} of bool tensors", "convert them, or use a logical operator")
    return dtype


def _floating(b: Builder, op: str, *operands: Operand) -> torch.dtype:
    if not (dtype := b.promote(*operands)).is_floating_point:
        raise unsupported(f"{op} in {dtype}", "convert to a floating-point dtype")
    return dtype


@rule("add")
def add(b: Builder, input: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    return b.compute(lambda x, y, scale: x + y * scale, b.promote(input, other), input, other, alpha)


@rule("sub", "subtract")
def sub(b: Builder, input: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    return b.compute(lambda x, y, scale: x - y * scale, _numeric(b, "sub", input, other), input, other, alpha)


@rule("mul", "multiply")
def mul(b: Builder, input: Operand, other: Operand) -> Value:
    return b.compute(operator.mul, b.promote(input, other), input, other)


@rule("div", "divide", "true_divide")
def div(b: Builder, input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise unsupported("div with a rounding_mode")
    return b.compute(operator.truediv, b.promote(input, other, to_float=True), input, other)


@rule("truediv")
def _divide_operator(b: Builder, input: Operand, other: Operand) -> Value:
    # Torch takes a number over a tensor through the reciprocal, and so does autocast.
    return div(b, input, other if b.value(input).shaped_by else b.autocast("reciprocal", other))


@rule("reciprocal")
def _reciprocal(b: Builder, input: Operand) -> Value:
    return _divide_operator(b, 1, input)


@rule("fmod")
def _fmod(b: Builder, input: Operand, other: Operand) -> Value:
    return b.compute(_primitive("fmod"), _floating(b, "fmod", input, other), input, other, exact=True)


@rule("remainder", "mod")
def _remainder(b: Builder, input: Operand, other: Operand) -> Value:
    def formula(x: Expr, y: Expr) -> Expr:
        rest = x.apply("fmod", y)
        return (rest + y).where(rest.apply("ne", 0) & (rest < 0).apply("xor", y < 0), rest)

    return b.compute(formula, _floating(b, "remainder", input, other), input, other, exact=True)


@rule("neg", "negative")
def _neg(b: Builder, input: Operand) -> Value:
    return b.compute(operator.neg, _numeric(b, "neg", input), input)


@rule("pos", "positive", "clone", "contiguous")
def _same(b: Builder, input: Operand) -> Value:
    return b.value(input)


def _power(x: Expr, exponent: Expr) -> Expr:
    power = exponent.constant
    if power in (0.5, -0.5):
        return x.apply("sqrt" if power == 0.5 else "rsqrt")
    if power in (1, 2, 3, 4, -1, -2):
        product = {1: x, 2: x * x, 3: x * x * x, 4: (x * x) * (x * x)}[abs(int(power))]
        return product if power > 0 else x.like(1) / product
    return x.apply("pow", exponent)


@rule("pow")
def _pow(b: Builder, input: Operand, exponent: Operand) -> Value:
    input, exponent = (b.autocast("pow.Tensor_Tensor", each) for each in (input, exponent))
    if type(exponent) is int and 1 <= exponent <= 4:
        return b.compute(lambda x: _power(x, x.like(exponent)), b.promote(input, exponent), input)
    return b.compute(_power, _floating(b, "this power", input, exponent), input, exponent)


@rule("square")
def _square(b: Builder, input: Operand) -> Value:
    return _pow(b, input, 2)


@rule("atan2", "arctan2")
def _atan2(b: Builder, input: Operand, other: Operand) -> Value:
    return b.compute(_primitive("atan2"), b.promote(input, other, to_float=True), input, other)


@rule("lerp")
def _lerp(b: Builder, input: Operand, end: Operand, weight: Operand) -> Value:
    def formula(x: Expr, y: Expr, w: Expr) -> Expr:  # from the nearer end, so that both ends are exact
        return (x + w * (y - x)).where(w.apply("abs") < 0.5, y - (y - x) * (1 - w))

    return b.compute(formula, _floating(b, "lerp", input, end, weight), input, end, weight)


@rule("addcmul")
def _addcmul(b: Builder, input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Value:
    dtype = b.promote(input, tensor1, tensor2)
    return b.compute(lambda x, y, z, scale: x + y * z * scale, dtype, input, tensor1, tensor2, value)


@rule("addcdiv")
def _addcdiv(b: Builder, input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Value:
    dtype = _floating(b, "addcdiv", input, tensor1, tensor2)
    return b.compute(lambda x, y, z, scale: x + y / z * scale, dtype, input, tensor1, tensor2, value)


@rule("where")
def where(b: Builder, condition: Operand, input: Operand, other: Operand) -> Value:
    test = b.value(condition)
    if test.dtype != torch.bool:
        raise unsupported(f"a condition of dtype {test.dtype}", "it must be bool")
    dtype = b.promote(input, other, among_tensors=True)
    return b.compute(lambda _, x, y: x.where(test.expr, y), dtype, test, input, other, exact=True)


@rule("masked_fill")
def _masked_fill(b: Builder, input: Value, mask: Operand, value: Operand) -> Value:
    return where(b, mask, _full_like(b, input, value), input)


@rule("full_like")
def _full_like(b: Builder, input: Value, fill_value: Operand, *, dtype: torch.dtype | None = None) -> Value:
    fill = b.convert(fill_value, dtype or input.dtype)
    return replace(fill, shaped_by=input.shaped_by | fill.shaped_by, has_dims=input.has_dims)


@rule("clamp", "clip")
def clamp(b: Builder, input: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    bounds = {op: bound for op, bound in (("at_least", min), ("at_most", max)) if bound is not None}
    if not bounds:
        raise unsupported("clamp without a bound")
    dtype, result = b.promote(input, *bounds.values()), b.value(input)
    for op, bound in bounds.items():
        result = b.compute(_primitive(op), dtype, result, bound, exact=True)
    return result


@rule("to", "type")
def _to(b: Builder, input: Operand, dtype: torch.dtype | Value) -> Value:
    return b.convert(input, dtype.dtype if isinstance(dtype, Value) else dtype)


@rule("getattr")
def _attribute(b: Builder, input: Value, name: str) -> Any:
    if name != "dtype":
        raise unsupported(f"Tensor.{name}", "the kernel serves every shape, so pass a size as an argument")
    return input.dtype


@rule("invert", "bitwise_not")
def _invert(b: Builder, input: Operand) -> Value:
    return RULES["xor"](b, input, True if b.value(input).dtype == torch.bool else -1)


def _real_function(op: str) -> Rule:
    def lower(b: Builder, input: Operand) -> Value:
        input = b.autocast(op, input)
        return b.compute(_primitive(op), b.promote(input, to_float=True), input)

    return lower


def _keeping_dtype(op: str) -> Rule:
    return lambda b, input: b.compute(_primitive(op), b.promote(input), input)


def _rounding(op: str) -> Rule:
    return lambda b, input: _keeping_dtype(op)(b, input) if input.dtype.is_floating_point else input


def _choosing(formula: Callable[..., Expr]) -> Rule:
    return lambda b, input, other: b.compute(formula, b.promote(input, other), input, other, exact=True)


def _extreme(op: str) -> Rule:
    def lower(b: Builder, input: Value, other: Operand) -> Value:
        if not b.value(other).shaped_by:
            raise unsupported(f"{op[:3]} along a dimension or with a number", "clamp takes numbers")
        return _choosing(_primitive(op))(b, input, other)

    return lower


def _bitwise(op: str) -> Rule:
    def lower(b: Builder, input: Operand, other: Operand) -> Value:
        if (dtype := b.promote(input, other)).is_floating_point:
            raise unsupported(f"a bitwise operation in {dtype}")
        return b.compute(_primitive(op), dtype, input, other)

    return lower


def _logical(op: str) -> Rule:
    return lambda b, input, other: b.compute(_primitive(op), torch.bool, input, other)


def _conversion(dtype: torch.dtype) -> Rule:
    return lambda b, input: b.convert(input, dtype)


def _test(formula: Callable[[Expr], Expr]) -> Rule:
    return lambda b, input: b.compute(formula, b.promote(input, to_float=True), input)


RULES |= {name: _real_function(name) for name in REAL_FUNCTIONS}
RULES |= {name: _keeping_dtype(name) for name in ("abs", "sign", "detach")}
RULES |= {name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")}
RULES |= {name: _choosing(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")}
RULES |= {name: _choosing(_primitive(name)) for name in ("eq", "ne")}
RULES |= {name: _extreme(op) for op in ("minimum", "maximum") for name in (op, op[:3])}
RULES |= {name: _bitwise(op) for op in ("and", "or", "xor") for name in (op, f"{op}_", f"bitwise_{op}")}
RULES |= {f"logical_{op}": _logical(op) for op in ("and", "or", "xor")}
RULES |= {
    name: _conversion(getattr(torch, name)) for name in ("half", "bfloat16", "float", "double", "int", "long", "bool")
}
RULES |= {
    "logical_not": lambda b, input: _logical("xor")(b, input, True),
    "isnan": _test(lambda x: x.apply("ne", x)),
    "isinf": _test(lambda x: x.apply("abs").apply("eq", math.inf)),
    "isfinite": _test(lambda x: x.apply("abs") < math.inf),
    "clamp_min": lambda b, input, min: clamp(b, input, min=min),
    "clamp_max": lambda b, input, max: clamp(b, input, max=max),
    "type_as": lambda b, input, other: _to(b, input, other),
    "zeros_like": lambda b, input, *, dtype=None: _full_like(b, input, 0, dtype=dtype),
    "ones_like": lambda b, input, *, dtype=None: _full_like(b, input, 1, dtype=dtype),
}
