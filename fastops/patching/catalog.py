"""Finds the rule for a class, or says why it has none."""

import importlib
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from fastops.ops.core.checks import complaint
from fastops.patching import (
    cnn,
    diffusers_attention,
    diffusers_layers,
    layers,
    norm_act,
    squeeze_excite,
    timm_cnns,
    timm_layers,
    transformer,
)
from fastops.patching.gate import gate_for
from fastops.patching.rule import CHECKPOINTING, Forward, Obstacle, Rule, qualified_name

_F = TypeVar("_F", bound=Forward)

_HOMES = (layers, cnn, norm_act, squeeze_excite, transformer, timm_layers, timm_cnns)
BUILT_IN = {
    name: rule for home in (*_HOMES, diffusers_layers, diffusers_attention) for name, rule in home.RULES.items()
}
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
    """Decorates `forward(self, ...)`, which `patch` then gives to modules of exactly this class, in place of any
    built-in rule.

    `obstacle(module)` may return the reason why an instance must be left.
    """
    op = "patching.register"
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise TypeError(complaint(op, "module_class", repr(module_class), "a subclass of torch.nn.Module"))

    def decorate(forward: _F) -> _F:
        _registered[module_class] = rule = custom_rule(forward, obstacle)
        gate_for(module_class, rule)
        return forward

    return decorate


def custom_rule(forward: Forward, obstacle: Obstacle | None = None) -> Rule:
    return Rule(("custom",), forward, decorators=(CHECKPOINTING,), first_obstacle=obstacle or Rule.obstacle)


def _is_from_transformers(cls: type) -> bool:
    return cls.__module__.startswith(("transformers.", "transformers_modules."))  # The second holds the Hub's code.


def _why_not_transformers() -> str | None:
    version = importlib.import_module("transformers").__version__
    is_known = (5, 17) <= tuple(map(int, version.split(".")[:2])) < (6, 0)
    return None if is_known else f"the rules are for transformers 5.17 and later 5.x, and this is {version}"


def _library_rule(cls: type) -> Rule | None:
    if not (_is_from_transformers(cls) or cls.__module__.startswith("peft.tuners.lora.")) or _why_not_transformers():
        return None
    from fastops.patching import huggingface

    return huggingface.rule_for(cls)


def rule_for(cls: type) -> Rule | None:
    return _registered.get(cls) or BUILT_IN.get(qualified_name(cls)) or _library_rule(cls)


def is_ours(module: nn.Module) -> bool:
    return (getattr(type(module).forward, "__module__", None) or "").startswith("fastops.")


def why_no_rule(module: nn.Module) -> str | None:
    """None for a module that is ours already, or whose work is in the modules that it holds."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return None if len(module._modules) else "it is compiled by TorchScript"
    if isinstance(module, _IDLE) or is_ours(module):
        return None
    if base := next(
        (
            base
            for base in cls.__mro__[1:]
            if issubclass(base, nn.Module) and (rule := rule_for(base)) and not rule.is_read
        ),
        None,
    ):
        return f"it is a subclass of {base.__name__}, and only exact types match"
    if module._modules and not module._parameters:
        return None
    return (_is_from_transformers(cls) and _why_not_transformers()) or "there is no rule for it"
