"""Nested state as JSON, with its tensors set aside. docs/checkpoints.md describes the form."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128)


def as_array(value: Tensor | np.ndarray) -> np.ndarray:
    """A dtype that NumPy lacks, such as bfloat16, keeps its bits in unsigned integers."""
    if isinstance(value, np.ndarray):
        return value
    tensor = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    is_foreign = (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype not in _NUMPY_FLOATS
    return (tensor.view(_BITS[tensor.itemsize]) if is_foreign else tensor).numpy()


def memory_of(tensor: Tensor) -> Hashable:
    """The same for tied weights."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def check_plain(tensor: Tensor, where: str) -> None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        kind = f"{type(tensor).__name__} ({tensor.layout}, {tensor.dtype}, on {tensor.device})"
        advice = "; use torch.distributed.checkpoint for a sharded model" * hasattr(tensor, "device_mesh")
        raise TypeError(f"{where} is a {kind}, and a checkpoint holds only plain dense tensors{advice}")


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Tensor | np.ndarray] = {}
        self._names: dict[Hashable, str] = {}

    def encode(self, value: Any, where: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            return self._encode_tensor(value, where)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return {"array": self._set_aside(value, where)}
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{where}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping):
            pairs = [[self.encode(key, where), self.encode(item, f"{where}/{key}")] for key, item in value.items()]
            node = {"counter" if isinstance(value, Counter) else "dict": pairs}
            # Modules keep their versions there.
            metadata = getattr(value, "_metadata", None)
            return node if metadata is None else {**node, "metadata": self.encode(metadata, where)}
        raise TypeError(f"{where} is a {type(value).__name__}, which only pickle could store")

    def _encode_tensor(self, tensor: Tensor, where: str) -> dict[str, Any]:
        check_plain(tensor, where)
        memory = memory_of(tensor)
        if memory not in self._names:
            self._names[memory] = self._set_aside(tensor, where)
        node: dict[str, Any] = {"tensor": self._names[memory], "dtype": str(tensor.dtype).removeprefix("torch.")}
        if not tensor.is_contiguous():  # An optimizer's state must lie as its parameter does.
            node["order"] = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
        return node

    def _set_aside(self, value: Tensor | np.ndarray, where: str) -> str:
        name = where
        while name in self.arrays:
            name += "'"
        self.arrays[name] = value
        return name


def decode(node: Any, array_named: Callable[[str], np.ndarray]) -> Any:
    def recurse(inner: Any) -> Any:
        return decode(inner, array_named)

    match node:
        case list():
            return [recurse(item) for item in node]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(recurse(items))
        case {"array": name}:
            return array_named(name)
        case {"tensor": name, "dtype": dtype}:
            tensor = torch.from_numpy(array_named(name)).view(getattr(torch, dtype))
            if "order" not in node:
                return tensor
            return torch.empty_permuted(tensor.shape, node["order"], dtype=tensor.dtype, device="cpu").copy_(tensor)
        case {"counter": pairs}:
            return Counter(dict(recurse(pairs)))
        case {"dict": pairs, "metadata": metadata}:
            state = OrderedDict(recurse(pairs))
            state._metadata = recurse(metadata)  # type: ignore[attr-defined]
            return state
        case {"dict": pairs}:
            return dict(recurse(pairs))
        case dict():
            raise ValueError(f"an entry is of an unknown kind, {list(node)}")
    return node
