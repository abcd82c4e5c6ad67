"""Stochastic rounding and 8-bit state, bit for bit as in rounding.cuh and quantized.cuh of csrc/optim.

Everything here is flat, in the order in which the kernel walks a parameter.
"""

import torch
from torch import Tensor

from fastops.ops.core.random import philox
from fastops.ops.core.torch_internals import is_non_overlapping_and_dense

BLOCK = 16
# In place of random bits, this rounds to nearest.
NEAREST = 1 << 15

_LEAST_CODE = 1 << 20

Order = tuple[int, ...] | None


def memory_order(x: Tensor) -> Order:
    """The dimensions of a permuted dense tensor, outermost first. Any other is walked row by row."""
    if x.is_contiguous() or not is_non_overlapping_and_dense(x):
        return None
    return tuple(sorted(range(x.dim()), key=x.stride, reverse=True))


def flatten(x: Tensor, order: Order) -> Tensor:
    return (x if order is None else x.permute(order)).flatten()


def unflatten(flat: Tensor, shape: torch.Size, order: Order) -> Tensor:
    if order is None:
        return flat.view(shape)
    return flat.view([shape[dim] for dim in order]).movedim(tuple(range(len(shape))), order)


def draw_noise(size: int, tensor_id: int, step: int, device: torch.device) -> Tensor:
    """16 random bits for each element."""
    counters = torch.arange((size + 7) // 8, device=device)
    words = philox(counters.new_zeros(()), counters, counters.new_tensor(step << 32 | tensor_id))
    return torch.stack([words & 0xFFFF, words >> 16], -1).flatten()[:size].int()


def round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """From float32 to bfloat16."""
    rounded = ((values.view(torch.int32) + noise) & ~0xFFFF).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).bfloat16()


def quantized_bytes(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK * (BLOCK + 1)


def _codes_and_exponents(state: Tensor, size: int) -> tuple[Tensor, Tensor]:
    blocks, flat = (size + BLOCK - 1) // BLOCK, state.view(-1)
    return flat[: blocks * BLOCK].view(blocks, BLOCK), flat[blocks * BLOCK : blocks * (BLOCK + 1)].view(blocks, 1)


def _times_power_of_two(values: Tensor, exponents: Tensor) -> Tensor:
    first, second = (((part + 127) << 23).view(torch.float32) for part in (exponents // 2, exponents - exponents // 2))
    return values * first * second


def dequantize(state: Tensor, size: int, is_signed: bool) -> Tensor:
    codes, exponents = (part.int() for part in _codes_and_exponents(state, size))
    values = ((codes & 0x7F if is_signed else codes) << 20).view(torch.float32)
    values = torch.where(codes > 0x7F, -values, values) if is_signed else values
    return _times_power_of_two(values, exponents).flatten()[:size]


def quantize_into(state: Tensor, values: Tensor, noise: Tensor | int, is_signed: bool) -> None:
    def in_blocks(flat: Tensor) -> Tensor:
        return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)

    codes, exponents = _codes_and_exponents(state, len(values))
    values, noise = in_blocks(values.float()), in_blocks(noise) if isinstance(noise, Tensor) else noise
    sizes = values.abs().nan_to_num(0, torch.inf)
    largest = sizes.amax(1, keepdim=True).view(torch.int32)
    scale = (((largest + _LEAST_CODE - 1) >> 23) - (15 if is_signed else 31)).clamp(min=0)
    bits = _times_power_of_two(sizes, -scale).view(torch.int32)
    if not is_signed:
        bits = bits.maximum(sizes.view(torch.int32).clamp(max=_LEAST_CODE))
    rounded = (bits + (noise << 4)) >> 20
    codes.copy_(rounded | values.signbit() * 0x80 if is_signed else rounded)
    exponents.copy_(scale)
