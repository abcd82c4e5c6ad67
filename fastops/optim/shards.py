"""DTensor parameters, as FSDP2 makes them. An update is elementwise, so each rank runs the kernel on its own shard."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import is_distributed

# A mesh, and those of its dimensions along which a tensor is divided. None for an ordinary tensor.
Division = tuple[Any, tuple[int, ...]] | None


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def placed_gradient(parameter: Any) -> Tensor:
    """The parameter's gradient, divided as the parameter is. Tensor parallelism can leave it as partial sums."""
    gradient = parameter.grad
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
    return gradient


def division_of(tensor: Any) -> Division:
    if not is_distributed(tensor):
        return None
    return tensor.device_mesh, tuple(dim for dim, place in enumerate(tensor.placements) if not place.is_replicate())


def from_every_shard(value: Tensor, division: Division) -> Tensor:
    """One value for each shard, the same on all ranks. Replicas count once."""
    if division is None:
        return value
    mesh, dims = division
    values = value.to(mesh.device_type).view(1)
    for dim in dims:
        gathered = values.new_empty(mesh.size(dim), len(values))
        torch.distributed.all_gather(list(gathered), values, mesh.get_group(dim))
        values = gathered.flatten()
    return values
