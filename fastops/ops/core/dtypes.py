"""Dtype rules: accumulation, and what autocast does to each kind of op."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastops.ops.core.torch_internals import has_autocast_rule, is_any_autocast_enabled

MaybeTensor = Tensor | None
MaybeDType = torch.dtype | None

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # The commonest are found first.

# Which ops autocast runs in float32 differs between devices and versions of torch, so ask it.
_UPCAST = {
    (name, device): has_autocast_rule(f"aten::{name}", device)
    for name in (
        "layer_norm",
        "rms_norm",
        "group_norm",
        "softmax.int",
        "log_softmax.int",
        "nll_loss",
        "pow.Tensor_Scalar",
    )
    for device in ("cpu", "cuda")
}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    """For plain implementations, which compute as the kernels do."""
    return x.to(accumulator(x.dtype))


def _autocast_device(x: Tensor) -> str | None:
    """The type of its device, if autocast is on there and would touch it."""
    if not (is_compiling() or is_any_autocast_enabled()):
        return None
    device = "cuda" if x.is_cuda else x.device.type  # The first form is several times quicker.
    return device if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64 else None


def autocast_dtype(x: Tensor) -> MaybeDType:
    """What autocast would cast it to for a matrix product, if anything."""
    device = _autocast_device(x)
    return None if device is None else torch.get_autocast_dtype(device)


def is_autocast(x: Tensor) -> bool:
    return _autocast_device(x) is not None


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matrix product."""
    return autocast_dtype(x) or x.dtype


def castable_to(x: Tensor, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes of the weights that enter a product with `x` as `dtype`."""
    return (dtype,) if _autocast_device(x) is None else (torch.float32, *HALF_DTYPES)


def result_dtype(torch_op: str, x: Tensor) -> torch.dtype:
    """The dtype that the named op of torch returns for `x`."""
    device = _autocast_device(x)
    return torch.float32 if device is not None and _UPCAST.get((torch_op, device)) else x.dtype
