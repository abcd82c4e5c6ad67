"""Spares a call the checks that an earlier one like it has passed. They can take longer than a small kernel."""

import functools
from collections.abc import Callable
from types import NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastops.ops.core.torch_internals import is_any_autocast_enabled

_F = TypeVar("_F", bound=Callable[..., Any])

_MOST_REMEMBERED = 4096
_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_CONSTANTS = frozenset((NoneType, bool, int, float, str, torch.dtype, torch.Size))


def _signature(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """With each constant's type, since 1 equals both 1.0 and True."""
    key: list[Any] = [*map(type, args)]
    for arg in args:
        kind = type(arg)
        if kind in _PLAIN:
            key += (*arg.shape, *arg.stride(), arg.dtype, arg.device, arg.layout)
        elif kind in _CONSTANTS:
            key.append(arg)
        elif kind is tuple or kind is list:
            key += (len(arg), *arg, *map(type, arg))
        else:
            raise TypeError("it may have more to it than its value")
    if is_any_autocast_enabled():
        key += [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cuda", "cpu")]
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
        except (TypeError, RuntimeError):  # An unusual argument, or a tensor without strides.
            key = ()
        result = check(*args)
        if key:
            if len(results) >= _MOST_REMEMBERED:
                results.clear()
            results[key] = result
        return result

    return remembering  # type: ignore[return-value]
