"""The optimizers' kernels. Each takes lists of tensors on one device, in any mix of dtypes."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops import rounding
from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import accumulator, widen
from fastops.ops.core.registry import kernel

State = list[Tensor | None]

SCALING = "Tensor? grad_scale, Tensor? found_inf, Tensor? grad_norm, float max_grad_norm"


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


def _muon(g: Tensor, state: State, step: float, scale: float, *_: float) -> Tensor:
    return scale * g


# Each advances the state in place, and returns the direction that the step subtracts lr times.
_RULES = {"sgd": _sgd, "adam": _adam, "rmsprop": _rmsprop, "muon": _muon}


def _clipping_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (widen(norm) + 1e-6)).clamp(max=1)


def is_skipped(found_inf: Tensor | None) -> bool:
    return found_inf is not None and bool(found_inf.item())


def gradient_factor(grad_scale: Tensor | None, grad_norm: Tensor | None, max_grad_norm: float) -> float:
    factor = 1 if grad_scale is None else 1 / grad_scale.item()
    return factor if grad_norm is None else factor * _clipping_factor(grad_norm, max_grad_norm).item()


def _read(state: Tensor, parameter: Tensor, is_signed: bool) -> Tensor:
    if state.dtype != torch.uint8:
        return widen(state)
    flat = rounding.dequantize(state, parameter.numel(), is_signed).to(accumulator(parameter.dtype))
    return rounding.unflatten(flat, parameter.shape, rounding.memory_order(parameter))


def _write(out: Tensor, value: Tensor, parameter: Tensor, noise: Tensor | None, is_signed: bool) -> None:
    order = rounding.memory_order(parameter)
    if noise is None:
        out.copy_(value)
    elif out.dtype == torch.uint8:
        rounding.quantize_into(out, rounding.flatten(value, order), noise, is_signed)
    else:
        out.copy_(rounding.round_stochastically(value, rounding.unflatten(noise, parameter.shape, order)))


@kernel(
    "optim",
    "(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] masters, Tensor(c!)[] step_counts,"
    " Tensor(d!)[] first_state, Tensor(e!)[] second_state, Tensor(f!)[] third_state, str rule, float[] constants,"
    f" float lr, Tensor? lr_tensor, float weight_decay, bool decoupled, bool maximize, {SCALING},"
    " bool stochastic_rounding=False, int[] ids=[]) -> ()",
)
def optimizer_step(
    parameters: list[Tensor], gradients: list[Tensor], masters: list[Tensor], step_counts: list[Tensor], *rest: Any
) -> None:
    """A list that is not needed is empty. csrc/optim/optim.h names each rule's constants and state.

    State in uint8 is 8-bit state. For that and for stochastic rounding, `ids` choose each tensor's random bits.
    """
    states, (rule, constants, lr, lr_tensor, weight_decay, decoupled, maximize) = rest[:3], rest[3:10]
    grad_scale, found_inf, grad_norm, max_grad_norm = rest[10:14]
    # The dispatcher leaves out the last arguments if they have their defaults.
    stochastic_rounding, ids = len(rest) > 14 and rest[14], rest[15] if len(rest) > 15 else []
    if is_skipped(found_inf):
        return
    lr = lr if lr_tensor is None else lr_tensor.item()
    grad_factor = (-1 if maximize else 1) * gradient_factor(grad_scale, grad_norm, max_grad_norm)
    for i, parameter in enumerate(parameters):
        p, g = widen(parameter), widen(gradients[i]) * grad_factor
        if masters:
            p = torch.where(masters[i].to(parameter.dtype) == parameter, masters[i], p)
        if decoupled:
            p = p * (1 - lr * weight_decay)
        elif weight_decay:
            g = g + weight_decay * p
        state = [_read(tensors[i], parameter, k == 0) if tensors else None for k, tensors in enumerate(states)]
        step = step_counts[i].add_(1).item() if step_counts else 0
        p = p - lr * _RULES[rule](g, state, step, *constants)
        is_stochastic = stochastic_rounding and parameter.dtype == torch.bfloat16 and not masters
        noise = rounding.draw_noise(parameter.numel(), ids[i], int(step), parameter.device) if ids else None
        for tensors, value in zip((parameters, masters, *states), (p, p, *state), strict=True):
            if tensors and value is not None:
                is_random = tensors[i].dtype == torch.uint8 or is_stochastic
                _write(tensors[i], value, parameter, noise if is_random else None, tensors is states[0])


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
