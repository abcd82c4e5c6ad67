"""Spares a call the checks that an earlier one like it has passed. They can take longer than a small kernel."""

import functools
from collections.abc import Callable
from types import NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastops.ops.core.dtypes import autocast_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.recipes import RECIPES
from fastops.ops.core.torch_internals import dispatch_mode_count, is_any_autocast_enabled

_F = TypeVar("_F", bound=Callable[..., Any])

_MOST_REMEMBERED = 4096
_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_PAIRS = frozenset((Parameters, *RECIPES.values()))
_SEQUENCES = frozenset((tuple, list))
_CONSTANTS = frozenset((NoneType, bool, int, float, str, torch.dtype, torch.Size))


@functools.cache
def _places(kinds: tuple[type, ...]) -> tuple[list[int], ...]:
    """Of the tensors, the layers' parameters and the sequences, among arguments of these types."""
    if not _PLAIN.union(_SEQUENCES, _CONSTANTS, _PAIRS).issuperset(kinds):
        raise TypeError("an argument may have more to it than its value")
    return tuple([i for i, kind in enumerate(kinds) if kind in wanted] for wanted in (_PLAIN, _PAIRS, _SEQUENCES))


def _of_tensor(x: Any) -> tuple[Any, ...]:
    if type(x) not in _PLAIN:
        raise TypeError("it may have more to it than its value")
    return (*x.shape, *x.stride(), x.dtype, x.device, x.layout)


def _signature(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """With each constant's type, since 1 equals both 1.0 and True."""
    kinds = tuple(map(type, args))
    key, (tensors, layers, sequences) = [*args, kinds], _places(kinds)
    for place in tensors:
        key[place] = _of_tensor(args[place])
    for place in layers:
        weight, bias = args[place]
        key[place] = weight if weight is None else _of_tensor(weight), bias if bias is None else _of_tensor(bias)
    for place in sequences:
        key[place] = (*args[place], *map(type, args[place]))
    if tensors and is_any_autocast_enabled():
        key.append(autocast_dtype(args[tensors[0]]))
    return tuple(key)


def by_signature(check: _F) -> _F:
    """For a function of constants, of tensors' shapes, strides, dtypes and devices, and of autocast's state.

    It takes positional arguments, which may be `Parameters`, and its result holds no tensor. Autocast counts on the
    first tensor's device.
    """
    results: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(check)
    def remembering(*args: Any) -> Any:
        if is_compiling() or dispatch_mode_count():  # Selective checkpointing must see the same views each time.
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
