"""Appends to a KV cache whose lengths are on the device."""

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.registry import kernel


@kernel("attention", "(Tensor(a!) keys, Tensor(b!) values, Tensor(c!) lengths, Tensor k, Tensor v) -> ()")
def append_to_cache_(keys: Tensor, values: Tensor, lengths: Tensor, k: Tensor, v: Tensor) -> None:
    places = lengths[:, None] + torch.arange(k.shape[1], device=k.device)
    if ((places < 0) | (places >= keys.shape[1])).any():
        raise IndexError(f"fastops: a position is out of range: the cache has room for {keys.shape[1]} tokens")
    rows = torch.arange(len(k), device=k.device)[:, None]
    keys[rows, places], values[rows, places] = k, v
    lengths += k.shape[1]


append_to_cache_.cost = Cost(argument_bytes=lambda keys, values, lengths, k, v: 2 * bytes_of(lengths, k, v))
