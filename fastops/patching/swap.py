"""Gives one module another forward, and takes it away again.

A module's class is exchanged for a subclass, which keeps everything in the instance as it is. Where the class must
stay, the forward is bound to the instance.
"""

import functools
import inspect
from types import MethodType
from typing import Any

from torch import nn

from fastops.patching.rule import STOCK, Forward, Rule


def patched_from(module: nn.Module) -> type[nn.Module] | None:
    """Reads `vars`, since a wrapper may answer for the attributes of the module inside it."""
    return vars(module).get(STOCK) or vars(type(module)).get(STOCK)


def has_foreign_forward(module: nn.Module) -> bool:
    """Pickling leaves the class's own forward in place of a bound one, which is as good as none."""
    forward = vars(module).get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def lost_in_pickling(module: nn.Module) -> bool:
    return "forward" in vars(module) and not has_foreign_forward(module)


def _blank(stock: Any, forward: Forward) -> nn.Module:
    return object.__new__(_derived(stock, forward))


@functools.cache
def _derived(stock: Any, forward: Forward) -> type[nn.Module]:
    """It has the stock name, by which libraries choose what to shard, initialise or keep on one device."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock, forward), self.__getstate__()

    members = {"forward": forward, STOCK: stock, "__reduce_ex__": reduce, "__module__": __package__}
    return type(stock.__name__, (stock,), members)


@functools.cache
def _method(stock: Any, patched: Forward) -> Forward:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A library that has wrapped this function goes on calling it after unpatch.
        return (patched if STOCK in self.__dict__ else stock.forward)(self, *args, **kwargs)

    # Trainer and generate read the signature. functools.wraps would let accelerate unwrap down to the stock forward.
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    forward.__doc__ = stock.forward.__doc__
    return forward


def install(module: nn.Module, rule: Rule, model: nn.Module) -> None:
    stock: Any = type(module)
    if rule.forward is not None:
        vars(module).pop("forward", None)
        if rule.keeps_class or module is model:
            module.forward = MethodType(_method(stock, rule.forward), module)  # type: ignore[method-assign]
        else:
            module.__class__ = rule.subclass or _derived(stock, rule.forward)
    vars(module)[STOCK] = stock
    rule.enter(module, model)


def is_removable(module: nn.Module, stock: Any, rule: Rule) -> bool:
    """False once something else, such as FSDP2 or a parametrization, has derived a class from ours."""
    cls = type(module)
    return cls is rule.subclass or STOCK in vars(cls) or getattr(cls, "forward", None) is stock.forward


def remove(module: nn.Module, stock: Any, rule: Rule) -> None:
    rule.leave(module)
    vars(module).pop(STOCK, None)
    if type(module).forward is not stock.forward:
        module.__class__ = stock
    elif rule.forward is not None:
        bound = getattr(vars(module).get("forward"), "__func__", None)
        if bound in (_method(stock, rule.forward), stock.forward):
            del module.forward
