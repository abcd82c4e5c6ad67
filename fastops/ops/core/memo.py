"""Spares a call the checks that an earlier one like it has passed. They can take longer than a small kernel."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, is_autocast_enabled
from torch.compiler import is_compiling

_F = TypeVar("_F", bound=Callable[..., Any])

_MOST_REMEMBERED = 4096
_PLAIN = frozenset((Tensor, torch.nn.Parameter))


def _signature(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """With each constant's type, since 1 equals both 1.0 and True."""
    key: list[Any] = [
        is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    ]
    for arg in args:
        kind = type(arg)
        if kind in _PLAIN:
            key += (arg.shape, arg.stride(), arg.dtype, arg.device, arg.layout)
        elif kind is tuple or kind is list:
            key += (kind, *arg, *map(type, arg))
        elif arg is None:
            key.append(None)
        elif isinstance(arg, Tensor):
            raise TypeError("a subclass may have more to it")
        else:
            key += (kind, arg)
    return tuple(key)


def by_signature(check: _F) -> _F:
    """For a function of constants, of tensors' shapes, strides, dtypes and devices, and of autocast's state.

    It takes positional arguments, and its result holds no tensor and is never changed.
    """
    results: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(check)
    def remembering(*args: Any) -> Any:
        if is_compiling():
            return check(*args)
        try:
            key = _signature(args)
            return results[key]
        except KeyError:
            pass
        except (TypeError, RuntimeError):  # Unhashable, or a tensor without strides.
            key = ()
        result = check(*args)
        if key:
            if len(results) >= _MOST_REMEMBERED:
                results.clear()
            results[key] = result
        return result

    return remembering  # type: ignore[return-value]
