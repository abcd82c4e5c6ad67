"""Whether a fused op may read a module's parameters instead of calling it.

These are asked on each call, since adapters and hooks come and go.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastops.ops.core.dtypes import FLOAT_DTYPES, matmul_dtype

_PLAIN_TYPES = (Tensor, nn.Parameter)


def has_hooks(module: nn.Module) -> bool:
    """A forward that is set on the instance counts as one: that is how accelerate offloads weights."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def is_bare(module: Any, cls: type[nn.Module]) -> bool:
    return type(module) is cls and not has_hooks(module)


def is_plain(x: Any) -> bool:
    """Dense, of a floating-point dtype, and no subclass."""
    return type(x) in _PLAIN_TYPES and x.dtype in FLOAT_DTYPES and x.layout == torch.strided and not x.is_nested


def are_trained_as(parameters: Sequence[Any], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether all need gradients, lie on `device` in one dtype, and enter products as `dtype`."""
    first = parameters[0]
    if not (is_plain(first) and first.dtype in (dtype, torch.float32) and matmul_dtype(first) == dtype):
        return False
    stored = first.dtype
    return all(
        [type(p) in _PLAIN_TYPES and p.requires_grad and p.dtype == stored and p.device == device for p in parameters]
    )
