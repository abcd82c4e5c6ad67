"""Hands the tensors in a `Saved` to autograd, which checks their versions, frees them, and shows them to hooks."""

from collections.abc import Iterator, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import complaint
from fastops.ops.core.torch_internals import version_of

# A tuple's type, its fields, and the places where a tensor or another tuple was.
Skeleton = tuple[type, list[Any], list[int]]

_CONSTANTS = frozenset((NoneType, bool, int, float, str, list, torch.dtype, torch.Size))


def take_tensors(state: tuple[Any, ...], tensors: list[Tensor]) -> Skeleton:
    """Moves them to the list. Only tuples are searched."""
    fields, places = list(state), []
    for place, value in enumerate(state):
        if type(value) in _CONSTANTS:
            continue
        if isinstance(value, tuple):
            fields[place] = take_tensors(value, tensors)
        elif isinstance(value, Tensor):
            fields[place] = None
            tensors.append(value)
        else:
            continue
        places.append(place)
    return type(state), fields, places


def restore_tensors(skeleton: Skeleton, tensors: Iterator[Tensor]) -> Any:
    kind, fields, places = skeleton
    fields = fields.copy()
    for place in places:
        inner = fields[place]
        fields[place] = next(tensors) if inner is None else restore_tensors(inner, tensors)
    return tuple.__new__(kind, fields)


class Unsaved:
    """Weights of which backward has copies. Changing them is then no error, unless a second derivative needs them."""

    __slots__ = ("_tensors", "_versions")

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._tensors = tensors
        try:
            self._versions = [version_of(each) for each in tensors if each is not None]
        except RuntimeError:  # An inference tensor has none, and cannot be changed in place.
            self._versions = [version_of(each) for each in tensors if each is not None and not each.is_inference()]

    def unchanged(self, op: str) -> Sequence[Any]:
        if self._versions != Unsaved(self._tensors)._versions:
            accepted = "one that is as it was in forward, since create_graph is set"
            raise RuntimeError(complaint(op, "a weight", "modified by an inplace operation", accepted))
        return self._tensors
