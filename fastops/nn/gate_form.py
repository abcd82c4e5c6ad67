"""Reads an fx graph between an expert's two products, and says which of the gates that `moe` fuses it computes.

patch traces a module's gate into such a graph, and the backend finds one in Dynamo's.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional as T

from fastops.ops.experts.gate import Gate

# Stands for the activation of a layer that is called, and whose name its owner must look up.
LAYER = "layer"

_FUNCTIONS = {
    **{getattr(home, name): name for home in (operator, torch) for name in ("add", "mul")},
    **{getattr(torch, name): name for name in ("chunk", "clamp", "relu", "sigmoid", "square")},
    **{getattr(T, name): name for name in ("gelu", "relu", "silu", "sigmoid")},
    operator.getitem: "getitem",
}
_PARAMETERS: dict[str, Any] = {
    "add mul getitem": lambda input, other: None,
    "chunk": lambda input, chunks, dim=0: None,
    "clamp": lambda input, min=None, max=None: None,
    "relu silu": lambda input, inplace=False: None,
    "gelu": lambda input, approximate="none": None,
    f"sigmoid square {LAYER}": lambda input: None,
}
_SIGNATURES = {name: inspect.signature(each) for names, each in _PARAMETERS.items() for name in names.split()}


class _Reading:
    def __init__(self, row: Node, number: Callable[[Any], Any]) -> None:
        self.row, self.number = row, number

    def call(self, node: Any, name: str) -> Any:
        """All its arguments, if it is that call. Symbolic numbers are fixed."""
        if not isinstance(node, Node) or node is self.row or not node.op.startswith("call"):
            return None
        if (_FUNCTIONS.get(node.target) if callable(node.target) else node.target) != name:
            return None
        try:
            bound = _SIGNATURES[name].bind(*node.args, **node.kwargs)
        except TypeError:
            return None
        bound.apply_defaults()
        return [self.number(each) for each in bound.args]

    def with_constant(self, node: Any, name: str, neutral: float) -> tuple[Any, float]:
        match self.call(node, name):
            case [Node() as x, int() | float() as constant] | [int() | float() as constant, Node() as x]:
                return x, float(constant)
        return node, neutral

    def factors(self, node: Any) -> list[Any]:
        operands = self.call(node, "mul")
        return [node] if operands is None else [each for operand in operands for each in self.factors(operand)]

    def layout(self, node: Any, part: int) -> str | None:
        """In which it is the gate's values, or as part 1 those of up."""
        source, index = self.call(node, "getitem") or (None, None)
        if type(index) is int and index == part and self.call(source, "chunk") == [self.row, 2, -1]:
            return "halves"
        every_other = [(..., slice(start, None, 2)) for start in (part or None, part)]
        return "interleaved" if source is self.row and index in every_other else None

    def activation(self, factors: list[Any]) -> tuple[Any, str, float] | None:
        """Its argument, its name, and alpha."""
        if len(factors) == 2:
            for x, other in (factors, factors[::-1]):
                scaled, alpha = self.with_constant((self.call(other, "sigmoid") or [None])[0], "mul", 1.0)
                if scaled is x and 0 < alpha < torch.inf:
                    return x, "silu", alpha
        node = factors[0] if len(factors) == 1 else None
        (squared,) = self.call(node, "square") or [None]
        known: list[Any] = [(name, node, name, [False]) for name in ("relu", "silu")]
        known.append(("relu2", squared, "relu", [False]))
        known += [("gelu", node, "gelu", ["none"]), ("gelu_tanh", node, "gelu", ["tanh"]), (LAYER, node, LAYER, [])]
        for name, result, function, options in known:
            if (arguments := self.call(result, function)) and arguments[1:] == options:
                return arguments[0], name, 1.0
        return None

    def gate(self, activated: list[Any], up: Any) -> Gate | None:
        gate, name, alpha = self.activation(activated) or (None, "", 1.0)
        up, up_offset = self.with_constant(up, "add", 0.0)
        gate, floor, limit = self.call(gate, "clamp") or (gate, None, None)
        up, *bounds = self.call(up, "clamp") or (up, None, None)
        if floor is not None or not (limit is None or (type(limit) in (int, float) and limit >= 0)):
            return None
        layout = self.layout(gate, 0)
        if not layout or self.layout(up, 1) != layout or bounds != ([None, None] if limit is None else [-limit, limit]):
            return None
        return Gate(layout, name, alpha, None if limit is None else float(limit), up_offset)


def read_gate(row: Node, hidden: Any, number: Callable[[Any], Any] = lambda argument: argument) -> Gate | None:
    """The gate that makes `hidden` of `row`, if it is a known one. `number` makes constants of symbolic arguments."""
    reading = _Reading(row, number)
    factors = reading.factors(hidden)
    gates = [reading.gate(factors[:place] + factors[place + 1 :], up) for place, up in enumerate(factors)]
    return next(filter(None, gates), None)


def options_of(gate: Gate) -> dict[str, Any]:
    """As `moe` takes them."""
    options = gate._asdict()
    return {"interleaved": options.pop("layout") == "interleaved", **options}
