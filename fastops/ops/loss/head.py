"""An output layer whose logits are `softcap * tanh(logit_scale * z / softcap) / temperature`: what its ops share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import as_int, check_floats, check_layer, complaint, is_integer, shape_error
from fastops.ops.core.copy import as_rows, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype


def check_positive(op: str, name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(complaint(op, name, value, "a positive number"))
    return float(value)


def checked_head(op: str, prefix: str, x: Tensor, weight: Tensor, bias: MaybeTensor) -> Tensor:
    """The input as rows, in the product's dtype."""
    names = [
        prefix + name for name in (("input", "weight", "bias") if prefix else ("input", "linear_weight", "linear_bias"))
    ]
    check_floats(op, 2, **dict(zip(names, (x, weight, bias), strict=True)))
    if x.dim() == 0:
        raise shape_error(op, names[0], x, "[..., features]")
    check_layer(op, (names[1], names[2]), weight, bias, x.shape[-1], matmul_dtype(x))
    return as_rows(to_dtype(x, matmul_dtype(x)))


def scale_and_cap(op: str, prefix: str, scale: Any, softcap: Any, temperature: Any) -> tuple[float, float]:
    """As the kernels take them, with the temperature in both. A cap of zero is none."""
    temperature = check_positive(op, "temperature", temperature)
    cap = 0.0 if softcap is None else check_positive(op, f"{prefix}softcap", softcap)
    return check_positive(op, f"{prefix}logit_scale", scale) / temperature, cap / temperature


def checked_workspace(op: str, workspace_bytes: Any, default: int) -> int:
    if workspace_bytes is not None and not (is_integer(workspace_bytes) and workspace_bytes > 0):
        raise ValueError(complaint(op, "workspace_bytes", workspace_bytes, "None or a positive integer"))
    return default if workspace_bytes is None else as_int(workspace_bytes)


def needed_gradients(*operands: MaybeTensor) -> list[bool]:
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in operands]


def through_logits(
    function: Callable[..., Sequence[Tensor]],
    operands: Sequence[MaybeTensor],
    needs: Sequence[bool],
    grads: Sequence[MaybeTensor],
) -> list[MaybeTensor]:
    """The gradients by PyTorch's own operations, for a second derivative, which needs the logits whole."""
    # Views, or else an input that was computed from a tied weight would add its share to that weight's gradient.
    views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in operands]
    pairs = [(result, grad) for result, grad in zip(function(*views), grads, strict=False) if grad is not None]
    wanted = [view for view, needed in zip(views, needs, strict=True) if needed]
    found = iter(
        torch.autograd.grad([pair[0] for pair in pairs], wanted, [pair[1] for pair in pairs], create_graph=True)
    )
    return [next(found) if needed else None for needed in needs]
