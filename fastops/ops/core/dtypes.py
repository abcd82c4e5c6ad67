"""Dtype rules: accumulation, and what autocast does to each kind of op."""

import torch
from torch import Tensor

MaybeTensor = Tensor | None

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)

# Which ops autocast runs in float32 differs between devices and versions of torch, so ask it.
_UPCAST = {
    (name, device): torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device.upper()}")
    for name in ("layer_norm", "rms_norm", "softmax.int", "log_softmax.int", "nll_loss")
    for device in ("cpu", "cuda")
}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    """For plain implementations, which compute as the kernels do."""
    return x.to(accumulator(x.dtype))


def _device_type(x: Tensor) -> str:
    return "cuda" if x.is_cuda else x.device.type  # The first form is several times quicker.


def is_autocast(x: Tensor) -> bool:
    return x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(_device_type(x))


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matrix product."""
    return torch.get_autocast_dtype(_device_type(x)) if is_autocast(x) else x.dtype


def result_dtype(torch_op: str, x: Tensor) -> torch.dtype:
    """The dtype that the named op of torch returns for `x`."""
    return torch.float32 if is_autocast(x) and _UPCAST.get((torch_op, _device_type(x))) else x.dtype
