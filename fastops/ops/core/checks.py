"""Argument checks. They run in Python, so the errors are the same on every device."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastops.ops.core.dtypes import FLOAT_DTYPES, HALF_DTYPES, matmul_dtype

_FLOAT_NAMES = "float16, bfloat16, float32 or float64"
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def complaint(op: str, argument: str, got: object, accepted: str) -> str:
    return f"fastops.{op}: {argument} is {got}; expected {accepted}"


def shape_error(op: str, argument: str, tensor: Tensor, accepted: str) -> ValueError:
    return ValueError(complaint(op, f"the shape of {argument}", tuple(tensor.shape), accepted))


def is_distributed(tensor: Any) -> bool:
    """Asks without importing DTensor, which is slow to load and which some builds of torch lack."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def is_ordinary(x: Any) -> bool:
    """Contiguous, of a floating-point dtype, and in eager mode. The cheapest ops need ask no more of it."""
    if is_compiling() or type(x) not in _PLAIN_TYPES:
        return False
    return x.dtype in FLOAT_DTYPES and x.layout is torch.strided and not x.is_nested and x.is_contiguous()


def check_floats(op: str, required: int = 1, /, **tensors: Tensor | None) -> None:
    """Each is a dense floating-point tensor on the device of the first. Those after the `required` may be None."""
    device = None
    for name, tensor in tensors.items():
        required -= 1
        if tensor is None and required < 0:
            continue
        is_usual = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested  # type: ignore[union-attr]
        if tensor is None or not is_usual or (device is not None and tensor.device != device):
            tensor = check_dense(op, name, tensor, device)
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(complaint(op, f"the dtype of {name}", tensor.dtype, _FLOAT_NAMES))
        if device is None:
            device = tensor.device


def check_indices(op: str, name: str, tensor: Tensor, device: torch.device) -> None:
    if check_dense(op, name, tensor, device).dtype not in (torch.int64, torch.int32):
        raise TypeError(complaint(op, f"the dtype of {name}", tensor.dtype, "int64 or int32"))


def check_dense(op: str, name: str, tensor: Tensor | None, device: torch.device | None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(complaint(op, name, f"of type {type(tensor).__name__}", "a tensor"))
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(complaint(op, name, "sparse or nested", "a dense tensor"))
    if is_distributed(tensor):
        raise TypeError(complaint(op, name, "a DTensor", "a local tensor: leave tensor-parallel layers to PyTorch"))
    if device is not None and tensor.device != device:
        raise ValueError(complaint(op, f"the device of {name}", tensor.device, f"{device}, like the others"))
    return tensor


def check_dtype(op: str, name: str, dtype: torch.dtype, expected: torch.dtype) -> None:
    if dtype != expected:
        raise TypeError(complaint(op, f"the dtype of {name}", dtype, f"{expected}, like the input's"))


def check_float_dtype(op: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(complaint(op, name, dtype, _FLOAT_NAMES))


def check_mixable(op: str, name: str, dtype: torch.dtype, other: torch.dtype) -> None:
    """Equal dtypes, or a half type beside float32."""
    if dtype != other and not (torch.float32 in (dtype, other) and (dtype in HALF_DTYPES or other in HALF_DTYPES)):
        mix = {torch.float64: "", torch.float32: " or a half type"}.get(other, " or torch.float32")
        raise TypeError(complaint(op, name, dtype, f"{other}{mix}"))


def check_shape(op: str, name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tensor.shape != tuple(shape):
        raise shape_error(op, name, tensor, str(tuple(shape)))


def check_choice(op: str, name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(complaint(op, name, repr(value), "one of " + ", ".join([repr(c) for c in choices])))


def is_integer(value: Any) -> bool:
    """NumPy's too. The first test spares torch.compile the second, which it cannot trace on a symbolic size."""
    return isinstance(value, (int, torch.SymInt)) or hasattr(value, "__index__")


def as_int(value: Any) -> int:
    """Of what `is_integer` accepts. A symbolic size stays one."""
    return cast(int, value) if isinstance(value, int | torch.SymInt) else operator.index(value)


def check_dim(op: str, dim: Any, x: Tensor) -> int:
    """Returns it counted from the front. A scalar has dimension 0, as in torch."""
    rank = max(x.dim(), 1)
    if not is_integer(dim):
        raise TypeError(complaint(op, "dim", repr(dim), "an integer"))
    if not -rank <= dim < rank:
        raise IndexError(complaint(op, "dim", dim, f"{-rank} to {rank - 1}"))
    return list(range(rank))[dim]  # Indexing makes it a constant under torch.compile.


def check_reduction(op: str, reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    """Returns the reduction, which torch's two legacy arguments override."""
    if size_average is not None or reduce is not None:
        return "none" if not (reduce is None or reduce) else "mean" if size_average is None or size_average else "sum"
    check_choice(op, "reduction", reduction, ("mean", "sum", "none"))
    return reduction


def check_broadcasts_to(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    ends = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.dim() > len(shape) or any([size != 1 and size != wanted for size, wanted in ends]):
        raise shape_error(op, name, tensor, f"one that broadcasts to {tuple(shape)}")


def check_constant(op: str, name: str, tensor: Tensor | None) -> None:
    """For an argument that has no gradient formula: dropping its gradient would be silent."""
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(complaint(op, name, "a tensor that requires a gradient", "a constant"))


def broadcast_shape(op: str, name: str, shape: Sequence[int], other: Sequence[int]) -> list[int]:
    rank = max(len(shape), len(other))
    result = []
    for a, b in zip([1] * (rank - len(shape)) + list(shape), [1] * (rank - len(other)) + list(other), strict=True):
        if a != 1 and b != 1 and a != b:
            raise ValueError(complaint(op, name, tuple(shape), f"one that broadcasts with {tuple(other)}"))
        result.append(b if a == 1 else a)
    return result


def check_layer(
    op: str, names: tuple[str, str], weight: Tensor, bias: Tensor | None, width: int, dtype: torch.dtype
) -> None:
    """Checks a linear layer that takes `width` features in `dtype`."""
    shape, stored = weight.shape, weight.dtype
    if len(shape) != 2 or shape[1] != width:
        raise shape_error(op, names[0], weight, f"[out_features, {width}]")
    if stored != dtype:
        check_dtype(op, names[0], matmul_dtype(weight), dtype)
    if bias is not None:
        check_shape(op, names[1], bias, shape[:1])
        if bias.dtype != stored:
            check_dtype(op, names[1], matmul_dtype(bias), dtype)
