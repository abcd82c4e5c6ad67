"""Gradient clipping."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from fastops.ops.checks import check_floats, complaint
from fastops.ops.copy import to_dtype
from fastops.ops.dtypes import accumulator
from fastops.ops.multi_tensor import clip_to_norm, mark_modified, total_norm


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
    by_device: dict[torch.device, list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            check_floats(op, gradient=parameter.grad)
            by_device.setdefault(parameter.device, []).append(parameter.grad)
    if not by_device:
        return torch.tensor(0.0)

    dtype = functools.reduce(torch.promote_types, {grad.dtype for grads in by_device.values() for grad in grads})
    norms = [total_norm(grads, norm_type, accumulator(dtype)) for grads in by_device.values()]
    norm = norms[0]
    if len(norms) > 1:
        norm = total_norm([part.to(norm.device) for part in norms], norm_type, norm.dtype)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(complaint(op, "the total norm", norm.item(), "a finite one, as error_if_nonfinite is set"))
    for device, grads in by_device.items():
        clip_to_norm(grads, norm.to(device), float(max_norm))
        mark_modified(grads)
    return to_dtype(norm, dtype)
