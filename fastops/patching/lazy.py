"""Stands where a model's code expects a tensor, and becomes that tensor for any use that we do not know."""

from typing import Any

from torch import Tensor

_OPERATORS = "add sub mul truediv pow matmul and or xor"
_METHODS = "getitem setitem len iter bool neg invert abs eq ne lt le gt ge"


class Lazy:
    """It is no tensor itself, so that torch.compile can make one and see through it."""

    def tensor(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*as_tensors(args), **{name: as_tensors(value) for name, value in (kwargs or {}).items()})


def as_tensors(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([as_tensors(each) for each in value])
    return value.tensor() if isinstance(value, Lazy) else value


def _through_tensor(name: str) -> Any:
    return lambda self, *args: getattr(self.tensor(), name)(*as_tensors(args))


for _name in (*_METHODS.split(), *[side + name for name in _OPERATORS.split() for side in ("", "r")]):
    setattr(Lazy, f"__{_name}__", _through_tensor(f"__{_name}__"))
