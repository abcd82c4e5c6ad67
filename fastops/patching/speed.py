"""Where our kernels lose to PyTorch's by over a tenth. Such a call stays PyTorch's."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.dtypes import is_autocast
from fastops.ops.core.torch_internals import allows_tf32_in_convolution

# The types of device on which they run.
DEVICES = ("cuda",)


def slower_dtype(x: Tensor) -> str | None:
    is_slower = x.dtype is torch.float64 and x.device.type in DEVICES
    return "PyTorch is faster in float64" if is_slower else None


def slower_product(layer: Any) -> str | None:
    weight = layer._parameters.get("weight")
    return None if weight is None else slower_dtype(weight)


def slower_convolution(layer: Any) -> str | None:
    weight = layer._parameters.get("weight")
    if weight is None or weight.dtype is not torch.float32:
        return slower_product(layer)
    is_exact = not is_autocast(weight) and not allows_tf32_in_convolution()
    is_slower = is_exact and weight.device.type in DEVICES and max(layer.kernel_size) > 1
    return "cuDNN is faster in float32 without TF32" if is_slower else None
