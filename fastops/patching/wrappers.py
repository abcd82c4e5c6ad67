"""Puts our forward inside the wrappers that another library has already put around a module's own.

The result is what that library would have built, had the module been patched first.
"""

from fnmatch import fnmatchcase
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from fastops.patching.proof import name_of
from fastops.patching.rule import Forward

# What the wrappers call the function inside them.
_INNER = ("model_forward", "func", "original_forward")
_GATE = "fastops.patching.gate.forward"


def _place_of_inner(wrapper: Any) -> tuple[Any, str] | None:
    if not isinstance(wrapper, FunctionType):
        return next(((wrapper, name) for name in _INNER if hasattr(wrapper, name)), None)
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    return next(((cells[name], "cell_contents") for name in _INNER if name in cells), None)


def _function(forward: Any) -> Any:
    return forward.__func__ if isinstance(forward, MethodType) else forward


def places_inside(module: nn.Module, known: tuple[str, ...]) -> list[tuple[Any, str]]:
    """The attributes that lead from the innermost wrapper to the class's forward. None, if a wrapper is not known."""
    wrapper = _function(vars(module).get("forward"))
    while any(fnmatchcase(name_of(wrapper), pattern) for pattern in known) and (place := _place_of_inner(wrapper)):
        inner = _function(getattr(*place))
        if inner is type(module).forward or name_of(inner) == _GATE:
            # accelerate unwraps by these two.
            others = [(wrapper, "__wrapped__"), (module, "_original_forward")]
            return [place, *[each for each in others if _function(getattr(*each, None)) is inner]]
        wrapper = inner
    return []


def put_inside(module: nn.Module, places: list[tuple[Any, str]], forward: Forward) -> None:
    for owner, name in places:
        setattr(owner, name, MethodType(forward, module) if isinstance(getattr(owner, name), MethodType) else forward)
