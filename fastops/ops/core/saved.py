"""Hands the tensors in a `Saved` to autograd, which checks their versions, frees them, and shows them to hooks."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import complaint
from fastops.ops.core.torch_internals import version_of

Places = tuple[int, ...]
# A tuple's type, its fields, and the places where tensors and other tuples were.
Skeleton = tuple[type, list[Any], Places, Places]


@functools.cache
def _places(*kinds: type) -> tuple[Places, Places]:
    """Of the tensors and of the tuples, among fields of these types."""
    tensors = [i for i, kind in enumerate(kinds) if issubclass(kind, Tensor)]
    tuples = [i for i, kind in enumerate(kinds) if issubclass(kind, tuple) and kind is not torch.Size]
    return tuple(tensors), tuple(tuples)


def take_tensors(state: tuple[Any, ...], tensors: list[Tensor]) -> Skeleton:
    """Moves them to the list. Only tuples are searched."""
    fields = [*state]
    tensors_at, tuples_at = _places(*map(type, state))
    for place in tensors_at:
        tensors.append(fields[place])
        fields[place] = None
    for place in tuples_at:
        fields[place] = take_tensors(fields[place], tensors)
    return type(state), fields, tensors_at, tuples_at


def restore_tensors(skeleton: Skeleton, tensors: Iterator[Tensor]) -> Any:
    kind, (*fields,), tensors_at, tuples_at = skeleton
    for place in tensors_at:
        fields[place] = next(tensors)
    for place in tuples_at:
        fields[place] = restore_tensors(fields[place], tensors)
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
