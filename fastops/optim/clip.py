"""Gradient clipping."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from fastops.ops.core.checks import check_floats, complaint
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import FLOAT_DTYPES, accumulator
from fastops.ops.multi_tensor import clip_to_norm, mark_modified, total_norm
from fastops.optim.shards import Division, division_of, from_every_shard, local, placed_gradient


def checked_gradient(op: str, parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    if type(gradient) is Tensor and gradient.dtype in FLOAT_DTYPES and gradient.layout == torch.strided:
        return gradient
    gradient = placed_gradient(parameter)
    check_floats(op, gradient=local(gradient))
    return gradient


def _by_place(gradients: list[Tensor]) -> dict[tuple[torch.device, Division], list[Tensor]]:
    groups: dict[tuple[torch.device, Division], list[Tensor]] = {}
    for gradient in gradients:
        groups.setdefault((gradient.device, division_of(gradient)), []).append(local(gradient))
    return groups


def _common_dtype(gradients: list[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {gradient.dtype for gradient in gradients})


def gradient_norm(gradients: list[Tensor], p: float, divisor: Tensor | None = None) -> Tensor:
    """In float32 or float64, on the device of the first. That of DTensors covers all their shards."""
    groups, dtype = _by_place(gradients), accumulator(_common_dtype(gradients))
    device = gradients[0].device
    parts = gradients
    if len(groups) > 1 or (device, None) not in groups:
        parts = [
            from_every_shard(total_norm(group, p, None, dtype), division).to(device)
            for (_, division), group in groups.items()
        ]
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
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = [checked_gradient(op, parameter) for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return torch.tensor(0.0)

    norm = gradient_norm(gradients, norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(complaint(op, "the total norm", norm.item(), "a finite one, as error_if_nonfinite is set"))
    for (device, _), group in _by_place(gradients).items():
        clip_to_norm(group, norm.to(device), float(max_norm))
    mark_modified(gradients)
    return to_dtype(norm, _common_dtype(gradients))
