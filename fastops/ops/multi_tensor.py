"""The optimizers' kernels. Each takes lists of tensors on one device, in any mix of dtypes."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import widen
from fastops.ops.core.registry import kernel

State = list[Tensor | None]


def _sgd(g: Tensor, state: State, step: float, momentum: float, dampening: float, nesterov: float) -> Tensor:
    if (buffer := state[0]) is None:
        return g
    buffer.mul_(momentum).add_(g, alpha=1 if step == 1 else 1 - dampening)
    return g + momentum * buffer if nesterov else buffer


def _adam(g: Tensor, state: State, step: float, beta1: float, beta2: float, eps: float) -> Tensor:
    mean, square, largest = state
    assert mean is not None and square is not None
    mean.lerp_(g, 1 - beta1)
    square.mul_(beta2).addcmul_(g, g, value=1 - beta2)
    largest = square if largest is None else largest.clamp_(min=square)
    return mean / (1 - beta1**step) / ((largest / (1 - beta2**step)).sqrt() + eps)


def _rmsprop(g: Tensor, state: State, step: float, alpha: float, eps: float, momentum: float) -> Tensor:
    square, buffer, mean = state
    assert square is not None
    square.mul_(alpha).addcmul_(g, g, value=1 - alpha)
    direction = g / ((square if mean is None else square - mean.lerp_(g, 1 - alpha) ** 2).sqrt() + eps)
    return direction if buffer is None else buffer.mul_(momentum).add_(direction)


# Each advances the state in place, and returns the direction that the step subtracts lr times.
_RULES = {"sgd": _sgd, "adam": _adam, "rmsprop": _rmsprop}


def _clipping_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (widen(norm) + 1e-6)).clamp(max=1)


@kernel(
    "optim",
    "(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] masters, Tensor(c!)[] step_counts,"
    " Tensor(d!)[] first_state, Tensor(e!)[] second_state, Tensor(f!)[] third_state, str rule, float[] constants,"
    " float lr, Tensor? lr_tensor, float weight_decay, bool decoupled, bool maximize, Tensor? grad_scale,"
    " Tensor? found_inf, Tensor? grad_norm, float max_grad_norm) -> ()",
)
def optimizer_step(
    parameters: list[Tensor], gradients: list[Tensor], masters: list[Tensor], step_counts: list[Tensor], *rest: Any
) -> None:
    """A list that is not needed is empty. csrc/optim/optim.h names each rule's constants and state."""
    states, (rule, constants, lr, lr_tensor, weight_decay, decoupled, maximize) = rest[:3], rest[3:10]
    grad_scale, found_inf, grad_norm, max_grad_norm = rest[10:]
    if found_inf is not None and found_inf.item():
        return
    lr = lr if lr_tensor is None else lr_tensor.item()
    grad_factor = (-1 if maximize else 1) / (1 if grad_scale is None else grad_scale.item())
    if grad_norm is not None:
        grad_factor *= _clipping_factor(grad_norm, max_grad_norm).item()
    for i, parameter in enumerate(parameters):
        p, g = widen(parameter), widen(gradients[i]) * grad_factor
        if masters:
            p = torch.where(masters[i].to(parameter.dtype) == parameter, masters[i], p)
        if decoupled:
            p = p * (1 - lr * weight_decay)
        elif weight_decay:
            g = g + weight_decay * p
        state = [widen(tensors[i]) if tensors else None for tensors in states]
        p = p - lr * _RULES[rule](g, state, step_counts[i].add_(1).item() if step_counts else 0, *constants)
        for tensors, value in zip((parameters, masters, *states), (p, p, *state), strict=True):
            if tensors and value is not None:
                tensors[i].copy_(value)


@kernel("optim", "(Tensor[] tensors, float p, Tensor? divisor, ScalarType dtype) -> Tensor")
def total_norm(tensors: list[Tensor], p: float, divisor: Tensor | None, dtype: torch.dtype) -> Tensor:
    norms = [torch.linalg.vector_norm(widen(tensor), p) for tensor in tensors if tensor.numel() > 0]
    norm = torch.linalg.vector_norm(torch.stack(norms), p) if norms else tensors[0].new_zeros(())
    return norm if divisor is None else norm / divisor.reshape(())


total_norm.outputs(lambda tensors, p, divisor, dtype: tensors[0].new_empty((), dtype=dtype))


@kernel("optim", "(Tensor(a!)[] tensors, Tensor norm, float max_norm) -> ()")
def clip_to_norm(tensors: list[Tensor], norm: Tensor, max_norm: float) -> None:
    factor = _clipping_factor(norm, max_norm)
    for tensor in tensors:
        tensor.copy_(widen(tensor) * factor)


def _step_bytes(parameters: list[Tensor], gradients: list[Tensor], *state_and_options: Any) -> int:
    return bytes_of(gradients) + 2 * bytes_of(parameters, *state_and_options[:5])


optimizer_step.cost = Cost(argument_bytes=_step_bytes)
clip_to_norm.cost = Cost(argument_bytes=lambda tensors, *_: 2 * bytes_of(tensors), skips_work=lambda *_: True)


def mark_modified(tensors: list[Tensor]) -> None:
    """Kernels write through raw pointers, so autograd would not notice that a saved tensor has changed."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)
