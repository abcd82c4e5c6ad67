"""What torch knows of a value beyond its expression: its dtype, and whose shape it has. Type promotion follows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fastops.fusion.graph import C_TYPES, Expr, Graph, Node, Number, register_dtype
from fastops.ops.core.checks import complaint
from fastops.ops.core.dtypes import HALF_DTYPES
from fastops.ops.core.torch_internals import has_autocast_rule


@dataclass(frozen=True)
class Value:
    expr: Expr  # of dtype `register_dtype(dtype)`
    dtype: torch.dtype
    shaped_by: frozenset[int] = frozenset()  # the tensor arguments that broadcast to its shape; none for a number
    has_dims: bool = False


Operand = Value | Number


def unsupported(what: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(f"fastops.fuse: {what} is not supported" + (f"; {advice}" if advice else ""))


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


@dataclass
class Builder:
    """Adds torch's operations to a graph."""

    graph: Graph
    default_dtype: torch.dtype
    autocast_device: str | None

    def tensor(self, slot: int, dtype: torch.dtype, has_dims: bool) -> Value:
        loaded = self.graph.add(Node("tensor", dtype, value=slot))
        return Value(loaded.cast(register_dtype(dtype)), dtype, frozenset([slot]), has_dims)

    def number(self, kind: str, slot: int) -> Value:
        dtype = torch.int64 if kind == "integer" else torch.float64
        return Value(self.graph.add(Node(kind, dtype, value=slot)), dtype)

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, int | float):
            raise TypeError(complaint("fuse", "an operand", repr(operand), "a tensor or a real number"))
        if isinstance(operand, int) and not -(2**63) <= operand < 2**63:
            raise ValueError(complaint("fuse", "a constant", operand, "one that fits in int64"))
        dtype = torch.bool if isinstance(operand, bool) else torch.int64 if isinstance(operand, int) else torch.float64
        return Value(self.graph.constant(operand, dtype), dtype)

    def promote(self, *operands: Operand, to_float: bool = False, among_tensors: bool = False) -> torch.dtype:
        """As `torch.result_type`. Numbers alone follow Python, unless the result is a tensor nonetheless."""
        values = [self.value(operand) for operand in operands]
        float_dtype = self.default_dtype if among_tensors or any(v.shaped_by for v in values) else torch.float64
        tiers = (
            [v.dtype for v in values if v.has_dims],
            [v.dtype for v in values if v.shaped_by and not v.has_dims],
            [float_dtype if v.dtype.is_floating_point else v.dtype for v in values if not v.shaped_by],
        )
        # A later tier counts only if it is of a higher category, and max() keeps the first among equals.
        dtype = max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=_category)
        return float_dtype if to_float and not dtype.is_floating_point else dtype

    def compute(
        self, formula: Callable[..., Expr], dtype: torch.dtype, *operands: Operand, exact: bool = False
    ) -> Value:
        """`formula` on the operands as `dtype`. With `exact`, those of another dtype are first rounded to it."""
        values = [self.value(operand) for operand in operands]
        exprs = [v.expr.cast(dtype) if exact and v.dtype != dtype else v.expr for v in values]
        result = formula(*(expr.cast(register_dtype(dtype)) for expr in exprs))
        shaped_by = frozenset().union(*(v.shaped_by for v in values))
        result_dtype = torch.bool if result.dtype == torch.bool else dtype
        return Value(result, result_dtype, shaped_by, any(v.has_dims for v in values))

    def convert(self, operand: Operand, dtype: torch.dtype) -> Value:
        if dtype not in C_TYPES:
            raise unsupported(f"a conversion to {dtype!r}")
        return self.compute(lambda x: x, dtype, operand, exact=True)

    def autocast(self, op: str, operand: Operand) -> Operand:
        """The operand as float32, if autocast would make it so for this op of torch's."""
        is_half = isinstance(operand, Value) and operand.dtype in HALF_DTYPES
        if is_half and self.autocast_device and has_autocast_rule(f"aten::{op}", self.autocast_device):
            return self.convert(operand, torch.float32)
        return operand
