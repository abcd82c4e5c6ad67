"""DTensor parameters, as FSDP2 makes them. Each rank updates its own shard, and only Muon needs the others'."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import is_distributed
from fastops.ops.core.copy import contiguous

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


def _cuts(tensor: Any) -> list[tuple[int, int]]:
    """Each dimension of the mesh along which a tensor is divided, with the tensor's dimension that it divides."""
    division = division_of(tensor)
    return [(dim, tensor.placements[dim].dim) for dim in division[1]] if division else []


def count(tensor: Any) -> int:
    return math.prod([tensor.device_mesh.size(mesh_dim) for mesh_dim, _ in _cuts(tensor)])


def largest_shape(tensor: Any) -> list[int]:
    """Of any rank's shard."""
    shape = list(tensor.shape)
    for mesh_dim, dim in _cuts(tensor):
        shape[dim] = -(-shape[dim] // tensor.device_mesh.size(mesh_dim))
    return shape


def stacked(row: Tensor, like: Any) -> Tensor:
    """A DTensor with a row from each shard of `like`. A distributed checkpoint would keep just one plain tensor."""
    if not is_distributed(like):
        return row
    from torch.distributed.tensor import DTensor, Shard

    placements = [place if place.is_replicate() else Shard(0) for place in like.placements]
    return DTensor.from_local(row, like.device_mesh, placements).to(row.device)


def summed_over_shards(values: Tensor, like: Any) -> Tensor:
    total = values
    for mesh_dim, _ in _cuts(like):
        total = total.to(like.device_mesh.device_type)
        torch.distributed.all_reduce(total, group=like.device_mesh.get_group(mesh_dim))
    return total.to(values.device)


def on_whole_matrices(function: Callable[[Tensor], Tensor], parts: Tensor, like: Any) -> Tensor:
    """This rank's parts of `function(matrices)`. Each matrix is put together on one rank, by all-to-all.

    `parts` is [matrices, rows, columns], of one shape on every rank, from tensors that are divided as `like` is. The
    function must not mind the order of rows and columns, or zeros among them. `parts` may be overwritten.
    """

    def exchange(x: Tensor, cuts: list[tuple[int, int]]) -> Tensor:
        if not cuts:
            return function(x)
        (mesh_dim, dim), *rest = cuts
        group, ranks, axis = like.device_mesh.get_group(mesh_dim), like.device_mesh.size(mesh_dim), 2 if dim else 1
        shares = [(len(x) + ranks - 1 - rank) // ranks for rank in range(ranks)]
        share = shares[group.rank()]
        mine = x.new_empty((ranks * share, *x.shape[1:]))
        torch.distributed.all_to_all_single(mine, x, [share] * ranks, shares, group)
        if share:
            mine = contiguous(mine.unflatten(0, (ranks, share)).movedim(0, axis)).flatten(axis, axis + 1)
            mine = contiguous(exchange(mine, rest).unflatten(axis, (ranks, -1)).movedim(axis, 0)).flatten(0, 1)
        torch.distributed.all_to_all_single(x, mine, shares, [share] * ranks, group)
        return x

    cuts = _cuts(like)
    return exchange(parts.to(like.device_mesh.device_type), cuts).to(parts.device) if cuts else function(parts)
