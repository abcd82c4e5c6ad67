"""Records a Python function with torch.fx, and replays the record through the rules."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer

from fastops.fusion.rules import RULES
from fastops.fusion.values import Builder, Value, unsupported

_NAMESPACES = (torch, torch.nn.functional, torch.special, operator)
# Functions that have a rule under a name which is not their own.
ALIASES: dict[Callable[..., Any], str] = {getattr: "getattr"}


class _Proxy(fx.Proxy):
    def _refuse_update(self, *_: Any) -> NoReturn:
        raise unsupported("an in-place update", "write `x = x + y` for `x += y`, and torch.where for `x[mask] = y`")

    # Python would turn these into their pure forms, and other names for the tensor would not see the change.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imod__ = _refuse_update
    __iand__ = __ior__ = __ixor__ = __setitem__ = _refuse_update

    def __float__(self) -> NoReturn:
        raise unsupported("float() or a function of `math` on an argument", "compute it outside, and pass the result")

    def __len__(self) -> NoReturn:
        raise unsupported("len()")


class _Tracer(GraphAppendingTracer):
    """Unlike `fx.symbolic_trace`, it patches no global, so it can run beside other threads and inside torch.compile."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            raise unsupported("a tensor that is not an argument", "pass it as one")
        return super().create_arg(a)

    def to_bool(self, obj: fx.Proxy) -> NoReturn:
        raise unsupported("control flow that depends on a tensor or a number", "use torch.where, or pass a bool")

    def iter(self, obj: fx.Proxy) -> NoReturn:
        raise unsupported("iteration over a tensor")


def trace(builder: Builder, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Calls `function`, with a proxy for each Value among the arguments. Its result has Values for proxies."""
    tracer = _Tracer(fx.Graph())
    values: dict[fx.Node, Any] = {}

    def stand_in(argument: Value) -> fx.Proxy:
        node = tracer.graph.placeholder(f"argument{len(values)}")
        values[node] = argument
        return tracer.proxy(node)

    result = tracer.create_arg(function(*[stand_in(each) if isinstance(each, Value) else each for each in arguments]))
    for node in tracer.graph.nodes:
        if node not in values:
            values[node] = _lower(builder, node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
    return fx.map_arg(result, values.__getitem__)


def _rule_name(target: Any) -> str | None:
    if isinstance(target, str):
        return target
    name = getattr(target, "__name__", "").removeprefix("special_")
    return name if any(getattr(space, name, None) is target for space in _NAMESPACES) else ALIASES.get(target)


def _lower(builder: Builder, node: fx.Node, args: Any, kwargs: Any) -> Any:
    shown = f"Tensor.{node.target}" if node.op == "call_method" else getattr(node.target, "__name__", str(node.target))
    rule = RULES.get(_rule_name(node.target) or "")
    if rule is None:
        raise unsupported(shown, "docs/fusion.md lists the operations that are")
    if node.target == "where" and len(args) > 1:
        args = (args[1], args[0], *args[2:])  # The method takes its condition second.
    try:
        inspect.signature(rule).bind(builder, *args, **kwargs)
    except TypeError as error:
        raise unsupported(f"this form of {shown}", str(error)) from None
    return rule(builder, *args, **kwargs)
