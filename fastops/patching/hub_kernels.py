"""transformers gives some layers a forward from the Hub's `kernels`, and does so afresh whenever the mode changes.

Such a forward stands for the class's own, so ours may take its place, and then keeps it.
"""

import functools
from typing import Any

from torch import nn

from fastops.nn.fallback import PATCH

_REPLACERS = ("set_use_kernels", "reset_kernels")
_SLOTS = ("forward", "_old_forward")


def is_from_hub(module: nn.Module, function: Any) -> bool:
    """The mark stays if something else replaces the forward later, so the name must agree too."""
    layer = getattr(module.__dict__.get("_kernel_repo"), "layer_name", None)
    return layer is not None and getattr(function, "__qualname__", None) == f"{layer}.forward"


def _keeping_ours(name: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    states = [vars(module) for module in model.modules() if PATCH in vars(module)]
    forwards = [{slot: state[slot] for slot in _SLOTS if slot in state} for state in states]
    try:
        return getattr(type(model), name)(model, *args, **kwargs)
    finally:
        for state, kept in zip(states, forwards, strict=True):
            state.update(kept)


def guard(module: nn.Module) -> None:
    for name in _REPLACERS:
        if hasattr(type(module), name):
            vars(module).setdefault(name, functools.partial(_keeping_ours, name, module))


def release(module: nn.Module) -> None:
    for name in _REPLACERS:
        if getattr(vars(module).get(name), "func", None) is _keeping_ours:
            del vars(module)[name]
