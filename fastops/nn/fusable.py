"""Whether a fused op may read a module's parameters instead of calling it.

This is asked on each call, since adapters and hooks come and go. A reason reads as "it has a hook", and None means yes.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fastops.nn.fallback import PATCH, say_once
from fastops.ops.core.dtypes import FLOAT_DTYPES
from fastops.ops.core.layer import Parameters
from fastops.ops.core.recipes import RECIPES
from fastops.ops.core.torch_internals import TRACING_TENSORS, checkpointed_region, has_global_hooks

# What a fused op takes a module for: a class of ours, the forward of a rule, or a key of KIND_TESTS.
Kind = Any
Part = tuple[Any, Kind]
_C = TypeVar("_C", bound=type[nn.Module])

PLAIN_TYPES = (nn.Parameter, Tensor, *TRACING_TENSORS)
# Each says whether it knows that a forward hook would do nothing now.
IDLE_HOOK_TESTS: list[Callable[[Any], bool]] = []
# For kinds that need not be patched: why a module may not be taken for one.
KIND_TESTS: dict[Kind, Callable[[Any], str | None]] = {}

# In a linear layer that runs in FP8: its recipe.
FLOAT8 = "_fastops_float8"

ONE_BY_ONE = "calls its layers one by one"
_GLOBAL_HOOK = "a global hook is to see it"
_forwards: dict[type, Any] = {nn.Identity: nn.Identity.forward}
_answers: WeakKeyDictionary[Any, dict[Part, str | None]] = WeakKeyDictionary()


def fusable(cls: _C) -> _C:
    """For a class of ours whose forward a fused op stands in for, so that one which is set later is noticed."""
    _forwards[cls] = cls.forward
    return cls


def is_plain(x: Any) -> bool:
    """Dense, of a floating-point dtype, and no subclass."""
    return type(x) in PLAIN_TYPES and x.dtype in FLOAT_DTYPES and x.layout == torch.strided and not x.is_nested


def unusual_weights(module: nn.Module, *, allow_dtensors: bool = False) -> str | None:
    for name, parameter in module._parameters.items():
        if parameter is None or (
            type(parameter) in PLAIN_TYPES and parameter.dtype in FLOAT_DTYPES and parameter.layout is torch.strided
        ):
            continue
        if hasattr(parameter, "device_mesh"):
            if not allow_dtensors:
                return f"its {name} is a DTensor that FSDP does not manage"
        elif type(parameter) not in PLAIN_TYPES:
            return f"its {name} is a {type(parameter).__name__}, as in a quantised layer"
        else:
            return f"its {name} is {'not dense' if parameter.dtype in FLOAT_DTYPES else parameter.dtype}"
    return None


def why_hooked(module: nn.Module) -> str | None:
    return own_hook(module) or (_GLOBAL_HOOK if has_global_hooks() else None)


def own_hook(module: nn.Module) -> str | None:
    state = module.__dict__  # A module's attributes are slow to read, since its class has a __getattr__.
    if state["_forward_pre_hooks"] or state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return "it has a hook"
    hooks = state["_forward_hooks"]
    if hooks and (torch.compiler.is_compiling() or not all(map(_is_idle, hooks.values()))):
        return "it has a hook"
    return None


def _is_idle(hook: Any) -> bool:
    return any(is_idle(hook) for is_idle in IDLE_HOOK_TESTS)


def _why_not_bare(module: Any, kind: Kind) -> str | None:
    """Why calling the module might do anything but what its `kind` is known to do."""
    if kind in KIND_TESTS:
        return KIND_TESTS[kind](module)
    state = module.__dict__ if isinstance(module, nn.Module) else {}
    if PATCH in state:
        return own_hook(module) or state[PATCH].why_not_inlined(module, kind)
    if type(module) is not kind:
        return f"it is a {type(module).__module__}.{type(module).__name__}"
    if "forward" in state or kind.forward is not _forwards[kind]:
        return "something else has replaced its forward"
    return own_hook(module) or unusual_weights(module)


def _first_obstacle(parts: Sequence[Part]) -> tuple[Any, str] | None:
    region = None if torch.compiler.is_compiling() else checkpointed_region()
    is_watched = has_global_hooks()
    for part in parts:
        reason = _GLOBAL_HOOK if is_watched else _why_not_bare(*part)
        if region is not None:
            # A recomputation must save the tensors that forward did, even if a hook has come or gone since.
            answers, is_recomputing = _answers.setdefault(region[0], {}), region[1]
            answers[part] = reason = answers.get(part, reason) if is_recomputing else reason
        if reason:
            return part[0], reason
    return None


def is_bare(module: Any, kind: Kind) -> bool:
    return _first_obstacle([(module, kind)]) is None


def why_not_fused(owner: nn.Module, parts: Sequence[Part]) -> str | None:
    obstacle = _first_obstacle(parts)
    return None if obstacle is None else f"of its {_name_in(owner, obstacle[0])}: {obstacle[1]}"


def _name_in(owner: nn.Module, part: nn.Module) -> str:
    """A place in a list is no name, and would make each block's reason another."""
    names = [name for name, module in owner.named_modules() if module is part]
    return names[0] if names and not any([letter.isdigit() for letter in names[0]]) else type(part).__name__


def may_fuse(owner: nn.Module, parts: Sequence[Part]) -> bool:
    """Says once why not."""
    if reason := why_not_fused(owner, parts):
        say_once(owner, ONE_BY_ONE, reason)
    return reason is None


def recipe_for(layer: Any) -> str | None:
    """Its FP8 recipe, except in inference, whose few tokens would not repay casting the weight."""
    recipe = layer.__dict__.get(FLOAT8)
    return recipe if recipe and (layer.training or torch.is_grad_enabled()) else None


def parameters_of(module: Any) -> Parameters:
    """Its weight and its bias, if it has one. Attributes take ten times as long as the table that holds them."""
    held, recipe = module._parameters, recipe_for(module) if FLOAT8 in module.__dict__ else None
    pair = RECIPES[recipe] if recipe else Parameters
    if "weight" in held and "bias" in held:
        return pair(held["weight"], held["bias"])
    if "weight" in held and "bias" not in module.__dict__ and not module._buffers:
        return pair(held["weight"], None)
    return pair(module.weight, getattr(module, "bias", None))
