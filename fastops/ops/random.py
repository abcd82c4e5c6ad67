"""Randomness for kernels, which compute it by Philox from a seed that they read on the device."""

import torch
from torch import Tensor


def draw_seed(device: torch.device) -> Tensor:
    """One non-negative int64, of shape (1,), from torch's generator for `device`.

    Because torch draws it, a graph replay gets a new one, checkpointing redraws the same one, and torch.compile does
    not merge two calls of a random op.
    """
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device)
