"""The optimizers' kernels. Each takes lists of tensors on one device, in any mix of dtypes."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.dtypes import widen
from fastops.ops.registry import kernel


@kernel(
    "optim",
    "(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] means, Tensor(c!)[] squares,"
    " Tensor(d!)[] max_squares, Tensor(e!)[] steps, float lr, Tensor? lr_tensor, float beta1, float beta2,"
    " float eps, float weight_decay, bool decoupled, bool maximize, Tensor? grad_scale, Tensor? found_inf) -> ()",
)
def adam_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    max_squares: list[Tensor],
    steps: list[Tensor],
    *settings: Any,
) -> None:
    lr, lr_tensor, beta1, beta2, eps, weight_decay, decoupled, maximize, grad_scale, found_inf = settings
    if found_inf is not None and found_inf.item():
        return
    lr = lr if lr_tensor is None else lr_tensor.item()
    grad_factor = (-1 if maximize else 1) / (1 if grad_scale is None else grad_scale.item())
    for i, parameter in enumerate(parameters):
        step = steps[i].add_(1).item()
        p, g = widen(parameter), widen(gradients[i]) * grad_factor
        if decoupled:
            p = p * (1 - lr * weight_decay)
        elif weight_decay:
            g = g + weight_decay * p
        m, v = widen(means[i]).lerp(g, 1 - beta1), beta2 * widen(squares[i]) + (1 - beta2) * g * g
        means[i].copy_(m)
        squares[i].copy_(v)
        if max_squares:
            v = torch.maximum(v, max_squares[i])
            max_squares[i].copy_(v)
        parameter.copy_(p - lr / (1 - beta1**step) * m / ((v / (1 - beta2**step)).sqrt() + eps))


@kernel("optim", "(Tensor[] tensors, float p, ScalarType dtype) -> Tensor")
def total_norm(tensors: list[Tensor], p: float, dtype: torch.dtype) -> Tensor:
    norms = [torch.linalg.vector_norm(widen(tensor), p) for tensor in tensors if tensor.numel() > 0]
    return torch.linalg.vector_norm(torch.stack(norms), p) if norms else tensors[0].new_zeros(())


total_norm.outputs(lambda tensors, p, dtype: tensors[0].new_empty((), dtype=dtype))


@kernel("optim", "(Tensor(a!)[] tensors, Tensor norm, float max_norm) -> ()")
def clip_to_norm(tensors: list[Tensor], norm: Tensor, max_norm: float) -> None:
    factor = (max_norm / (widen(norm) + 1e-6)).clamp(max=1)
    for tensor in tensors:
        tensor.copy_(widen(tensor) * factor)


def mark_modified(tensors: list[Tensor]) -> None:
    """Kernels write through raw pointers, so autograd would not notice that a saved tensor has changed."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)
