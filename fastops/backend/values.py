"""What Dynamo knows of a node: its name, and the fake tensor that stands for its value."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fastops.ops.core.dtypes import FLOAT_DTYPES
from fastops.ops.core.torch_internals import schemas_of


class Leave(Exception):
    """Raised by a rewrite, with the reason why a call stays PyTorch's."""


class NoGain(Leave):
    """The call is understood, but PyTorch runs it at least as fast."""


class Fault(Leave):
    """Stands for any other exception that a rewrite raises."""


def value(arg: Any) -> Any:
    return arg.meta.get("example_value") if isinstance(arg, Node) else arg


def is_tensor(arg: Any) -> bool:
    return isinstance(value(arg), torch.Tensor)


def is_float(arg: Any) -> bool:
    return is_tensor(arg) and value(arg).dtype in FLOAT_DTYPES


def is_number(arg: Any) -> bool:
    """Known now, unlike a symbolic size or a float that Dynamo has made an input."""
    return type(arg) in (int, float)


def shape(node: Any) -> tuple[Any, ...]:
    return tuple(value(node).shape)


def dtype(node: Any) -> torch.dtype:
    return value(node).dtype


def holds(condition: Any) -> bool:
    """For every size that the graph will be run with. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(holds(a == b) for a, b in zip(first, second, strict=True))


def fixed(arg: Any) -> float:
    """A kernel's setting. If it is symbolic, Dynamo compiles again when it changes."""
    if is_tensor(arg):
        raise Leave("a setting that is usually a number is a tensor")
    return float(value(arg))


def rounded(number: float, *dtypes: torch.dtype) -> Any:
    """To each of these in turn."""
    x = torch.tensor(number, dtype=torch.float64, device="cpu")
    return functools.reduce(torch.Tensor.to, dtypes, x).item()


def can_hold(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast between these floating-point dtypes loses nothing."""
    return wide in FLOAT_DTYPES and narrow in FLOAT_DTYPES and (wide == narrow or wide.itemsize > narrow.itemsize)


def name_of(node: Node) -> tuple[str, str]:
    """For a call of PyTorch's or of Python's operators: "F", "torch", "Tensor" or "operator", and the name there."""
    target: Any = node.target
    if node.op == "call_method" and is_tensor(node.args[0]):
        is_operator = target.startswith("__") and hasattr(operator, target)
        return ("operator", getattr(operator, target).__name__) if is_operator else ("Tensor", target)
    if node.op != "call_function":
        return "", ""
    if target is getattr and is_tensor(node.args[0]):
        return "Tensor", str(node.args[1])
    if schemas := schemas_of(target):
        library, _, name = schemas[0].name.partition("::")
        return ("torch", name) if library == "aten" else ("", "")
    homes = {"torch.nn.functional": "F", "_operator": "operator"}
    homes |= dict.fromkeys(("torch", "torch.functional", "torch._C._nn"), "torch")
    home = homes.get(getattr(target, "__module__", ""))
    return (home, target.__name__) if home else ("", "")
