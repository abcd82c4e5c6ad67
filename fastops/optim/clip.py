"""Gradient clipping."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from fastops.ops.checks import check_floats, complaint
from fastops.ops.copy import to_dtype
from fastops.ops.dtypes import accumulator
from fastops.ops.multi_tensor import clip_to_norm, mark_modified, total_norm


def check_gradient(op: str, gradient: Tensor) -> None:
    check_floats(op, gradient=gradient)
    if hasattr(gradient, "device_mesh"):
        raise TypeError(complaint(op, "gradient", "a DTensor", "an ordinary tensor"))


def _by_device(gradients: list[Tensor]) -> dict[torch.device, list[Tensor]]:
    groups: dict[torch.device, list[Tensor]] = {}
    for gradient in gradients:
        groups.setdefault(gradient.device, []).append(gradient)
    return groups


def _common_dtype(gradients: list[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {gradient.dtype for gradient in gradients})


def gradient_norm(gradients: list[Tensor], p: float, divisor: Tensor | None = None) -> Tensor:
    """In float32 or float64, on the device of the first."""
    groups, dtype = list(_by_device(gradients).values()), accumulator(_common_dtype(gradients))
    device = gradients[0].device
    parts = groups[0] if len(groups) == 1 else [total_norm(group, p, None, dtype).to(device) for group in groups]
    return total_norm(parts, p, None if divisor is None else divisor.to(device), dtype)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`. Only `error_if_nonfinite` makes the host wait for the GPU."""
    op, norm_type = "optim.clip_grad_norm_", float(norm_type)
    if not norm_type > 0:
        raise ValueError(complaint(op, "norm_type", norm_type, "a positive number or inf"))
    gradients = [p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if p.grad is not None]
    for gradient in gradients:
        check_gradient(op, gradient)
    if not gradients:
        return torch.tensor(0.0)

    norm = gradient_norm(gradients, norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(complaint(op, "the total norm", norm.item(), "a finite one, as error_if_nonfinite is set"))
    for device, group in _by_device(gradients).items():
        clip_to_norm(group, norm.to(device), float(max_norm))
        mark_modified(group)
    return to_dtype(norm, _common_dtype(gradients))
