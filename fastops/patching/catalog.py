"""Finds the rule for a class, or says why it has none."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from fastops.ops.core.checks import complaint
from fastops.patching import cnn, layers
from fastops.patching.rule import Forward, Obstacle, Rule, qualified_name

_F = TypeVar("_F", bound=Forward)

_BUILT_IN = {**layers.RULES, **cnn.RULES}
_registered: dict[type, Rule] = {}

# They hold or reshape, and launch nothing.
_IDLE = (
    nn.Identity,
    nn.Flatten,
    nn.Unflatten,
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
)


def register(module_class: type[nn.Module], *, obstacle: Obstacle | None = None) -> Callable[[_F], _F]:
    """Decorates `forward(self, ...)`, which `patch` then gives to modules of exactly this class.

    `obstacle(module)` may return the reason why an instance must be left.
    """
    op = "patching.register"
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise TypeError(complaint(op, "module_class", repr(module_class), "a subclass of torch.nn.Module"))
    if qualified_name(module_class) in _BUILT_IN or _library_rule(module_class):
        raise ValueError(complaint(op, "module_class", module_class.__name__, "a class without a built-in rule"))

    def decorate(forward: _F) -> _F:
        _registered[module_class] = Rule(("custom",), forward, obstacle=obstacle or Rule.obstacle)
        return forward

    return decorate


def _is_from_transformers(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def _why_not_transformers() -> str | None:
    version = importlib.import_module("transformers").__version__
    is_known = (5, 17) <= tuple(map(int, version.split(".")[:2])) < (6, 0)
    return None if is_known else f"the rules are for transformers 5.17 and later 5.x, and this is {version}"


def _library_rule(cls: type) -> Rule | None:
    if not _is_from_transformers(cls) or _why_not_transformers():
        return None
    from fastops.patching import huggingface

    return huggingface.rule_for(cls)


def rule_for(cls: type) -> Rule | None:
    return _registered.get(cls) or _BUILT_IN.get(qualified_name(cls)) or _library_rule(cls)


def why_no_rule(module: Any) -> str | None:
    """None for a module that is ours already, or that only arranges others."""
    cls = type(module)
    if isinstance(module, _IDLE) or getattr(cls.forward, "__module__", "").startswith("fastops."):
        return None
    if base := next((base for base in cls.__mro__[1:] if rule_for(base)), None):
        return f"it is a subclass of {base.__name__}, and only exact types match"
    if module._modules and not module._parameters:
        return None
    return (_is_from_transformers(cls) and _why_not_transformers()) or "there is no rule for it"
