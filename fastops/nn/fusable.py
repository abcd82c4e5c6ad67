"""Whether a fused op may read a module's parameters instead of calling it.

This is asked on each call, since adapters and hooks come and go. A reason reads as "it has a hook", and None means yes.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fastops.nn.fallback import PATCH, say_once
from fastops.ops.core.dtypes import FLOAT_DTYPES, matmul_dtype
from fastops.ops.core.torch_internals import TRACING_TENSORS, checkpointed_region, has_global_hooks

# What a fused op takes a module for: a class of ours, or the forward of a rule.
Kind = Any
Part = tuple[Any, Kind]
_C = TypeVar("_C", bound=type[nn.Module])

PLAIN_TYPES = (nn.Parameter, Tensor, *TRACING_TENSORS)
# Each says whether it knows that a forward hook would do nothing now.
IDLE_HOOK_TESTS: list[Callable[[Any], bool]] = []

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
            type(parameter) in PLAIN_TYPES and parameter.dtype in FLOAT_DTYPES and parameter.layout == torch.strided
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
    return _own_hook(module) or (_GLOBAL_HOOK if has_global_hooks() else None)


def _own_hook(module: nn.Module) -> str | None:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return "it has a hook"
    for hook in module._forward_hooks.values():
        if torch.compiler.is_compiling() or not any(is_idle(hook) for is_idle in IDLE_HOOK_TESTS):
            return "it has a hook"
    return None


def _why_not_bare(module: Any, kind: Kind) -> str | None:
    """Why calling the module might do anything but what its `kind` is known to do."""
    patch = module.__dict__.get(PATCH) if isinstance(module, nn.Module) else None
    if patch is not None:
        return _own_hook(module) or patch.why_not_inlined(module, kind)
    if type(module) is not kind:
        return f"it is a {type(module).__module__}.{type(module).__name__}"
    if "forward" in module.__dict__ or kind.forward is not _forwards[kind]:
        return "something else has replaced its forward"
    return _own_hook(module) or unusual_weights(module)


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
        say_once(owner, "calls its layers one by one", reason)
    return reason is None


def are_trained_as(parameters: Sequence[Any], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether all need gradients, lie on `device` in one dtype, and enter products as `dtype`."""
    first = parameters[0]
    if not (is_plain(first) and first.dtype in (dtype, torch.float32) and matmul_dtype(first) == dtype):
        return False
    stored = first.dtype
    return all(
        [type(p) in PLAIN_TYPES and p.requires_grad and p.dtype == stored and p.device == device for p in parameters]
    )
