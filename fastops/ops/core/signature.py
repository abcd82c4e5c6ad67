"""A layer's arguments are named tuples, and an op's are flat. This leads from the one to the other, and back."""

from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    list[int]: "int[]",
}


class Argument:
    """Read from an annotation: one of the op's arguments, or a named tuple of several."""

    def __init__(self, annotation: Any, name: str = "") -> None:
        self.name, self.is_optional = name, isinstance(annotation, UnionType)
        (self.kind,) = set(get_args(annotation)) - {NoneType} if self.is_optional else (annotation,)
        hints = {} if self.kind in _TYPES else get_type_hints(self.kind)
        self.fields = [Argument(hint, f"{name}_{field}".lstrip("_")) for field, hint in hints.items()]

    def schema(self) -> list[str]:
        if self.kind in _TYPES:
            return [f"{_TYPES[self.kind]}{'?' * self.is_optional} {self.name}"]
        return [entry for field in self.fields for entry in field.schema()]

    def read(self, values: Iterator[Any]) -> Any:
        """An optional tuple is absent if its first field is."""
        if self.kind in _TYPES:
            return next(values)
        fields = [field.read(values) for field in self.fields]
        return None if self.is_optional and fields[0] is None else self.kind(*fields)


def flattened(options: tuple[Any, ...]) -> list[Any]:
    values = []
    for value in options:
        values += flattened(value) if isinstance(value, tuple) else [value]
    return values
