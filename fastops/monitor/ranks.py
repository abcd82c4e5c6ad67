"""Lets the processes of a distributed run agree, on the host, so that none waits for its GPU."""

from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, alone: bool) -> None:
        is_distributed = not alone and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.own, self.count = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        self._group: Any = dist.new_group(backend="gloo") if is_distributed else None

    def largest(self, values: list[int]) -> list[int]:
        """Of each value, over the ranks."""
        if self.count == 1:
            return values
        tensor = torch.tensor(values, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self._group)
        return values
