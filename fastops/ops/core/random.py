"""Randomness for kernels, which compute it by Philox from a seed that they read on the device."""

import torch
from torch import Tensor


def draw_seed(device: torch.device) -> Tensor:
    """One non-negative int64, of shape (1,), from torch's generator for `device`.

    Because torch draws it, a graph replay gets a new one, checkpointing redraws the same one, and torch.compile does
    not merge two calls of a random op.
    """
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device)


def philox(seed: Tensor, counters: Tensor, streams: Tensor | None = None) -> Tensor:
    """The four words of csrc/common/philox.cuh for each counter and stream below 2^63, along a new last dimension."""

    def low(value: Tensor) -> Tensor:
        return value & 0xFFFFFFFF

    def high(value: Tensor) -> Tensor:
        return low(value >> 32)

    streams = torch.zeros_like(counters) if streams is None else streams
    a, b, c, d = low(counters), high(counters), low(streams), high(streams)
    for step in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # These wrap around, which keeps all 64 bits.
        a, b = high(second) ^ b ^ low(low(seed) + step * 0x9E3779B9), low(second)
        c, d = high(first) ^ d ^ low(high(seed) + step * 0xBB67AE85), low(first)
    return torch.stack([a, b, c, d], -1)
