"""Run by torchrun. Muon, stochastic rounding and 8-bit state on shards and on replicas."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from examples import ranks
from fastops import optim
from fastops.models import GPT, GPTConfig

# Uneven and empty shards, fewer and more matrices than ranks, and filters.
SHAPES = [(13, 20), (13, 20), (13, 20), (1, 9), (40, 6), (6, 3, 2, 2), (6, 3, 2, 2), (7, 5)]


def placed(whole, mesh, placements):
    part = whole.detach()
    for dim, place in enumerate(placements):
        if place.is_shard():
            chunks = [*part.chunk(mesh.size(dim), place.dim), *[part.narrow(place.dim, 0, 0)] * mesh.size(dim)]
            part = chunks[mesh.get_local_rank(dim)]
    part = part.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())


def assert_parts_agree(ours, wholes, atol):
    for mine, whole in zip(ours, wholes, strict=True):
        expected = placed(whole, mine.device_mesh, mine.placements).to_local()
        torch.testing.assert_close(mine.to_local(), expected, rtol=0, atol=atol)


def train_both(make, mesh, placements, device, steps):
    wholes = [torch.zeros(shape, device=device, requires_grad=True) for shape in SHAPES]
    ours = [placed(whole, mesh, placements).requires_grad_() for whole in wholes]
    optimizers = make(ours), make(wholes)
    for _ in range(steps):
        for mine, whole in zip(ours, wholes, strict=True):
            whole.grad = torch.randn_like(whole)
            mine.grad = placed(whole.grad, mesh, placements)
        optimizers[0].step(), optimizers[1].step()
    return ours, wholes, optimizers


def check_muon(mesh, placements, device):
    """An update is near 0.2. Orthogonalising each shard would be off by about as much."""
    for workspace_bytes in (1, 2**30):

        def make(parameters, workspace_bytes=workspace_bytes):
            groups = [{"params": parameters, "use_muon": True}]
            return optim.MuonAdamW(groups, 1.0, max_grad_norm=1.0, workspace_bytes=workspace_bytes)

        assert_parts_agree(*train_both(make, mesh, placements, device, 2)[:2], atol=0.01)


def check_conversion(mesh, placements, device):
    ours, wholes, (small, peer) = train_both(lambda p: optim.Adam(p, state_bits=8), mesh, placements, device, 1)
    assert_parts_agree(ours, wholes, atol=1e-6)
    full = optim.Adam(ours)
    full.load_state_dict(small.state_dict())
    for mine in ours:
        exact = 0.1 * mine.grad.to_local()
        torch.testing.assert_close(full.state[mine]["exp_avg"].to_local(), exact, rtol=2**-3, atol=1e-5)
    if any(place.is_shard() and mesh.size(dim) > 1 for dim, place in enumerate(placements)):
        with pytest.raises(ValueError, match="in as many shards"):
            small.load_state_dict(peer.state_dict())


def step(model, optimizer, seed):
    tokens = torch.randint(20, (2, 9), generator=torch.Generator().manual_seed(10 * seed + dist.get_rank()))
    tokens = tokens.to(next(model.parameters()).device)
    model(tokens[:, :-1], tokens[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()


def compact_optimizer(model):
    return optim.MuonAdamW(model, 0.01, stochastic_rounding=True, state_bits=8, max_grad_norm=1.0)


def check_replicas_stay_equal(start):
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(start))
    optimizer = compact_optimizer(model)
    with torch.random.fork_rng():
        torch.manual_seed(dist.get_rank())
        for seed in range(3):
            step(model, optimizer, seed)
    for parameter, before in zip(model.parameters(), start.parameters(), strict=True):
        dist.broadcast(first := parameter.detach().float(), 0)
        assert torch.equal(parameter.float(), first) and not torch.equal(parameter, before)


def check_a_distributed_checkpoint(start, mesh, folder):
    models = [fully_shard(copy.deepcopy(start), mesh=mesh) for _ in range(2)]
    whole, resumed = (compact_optimizer(model) for model in models)
    step(models[0], whole, 0), step(models[0], whole, 1)
    dcp.save(get_optimizer_state_dict(models[0], whole), checkpoint_id=folder)
    dcp.load(state := get_optimizer_state_dict(models[1], resumed), checkpoint_id=folder)
    set_optimizer_state_dict(models[1], resumed, state)
    models[1].load_state_dict(models[0].state_dict())
    step(models[0], whole, 2), step(models[1], resumed, 2)
    for first, second in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(first.to_local(), second.to_local())


def main():
    device = ranks.join(torch.device(sys.argv[1]))
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    divisions = [(mesh, [Shard(0)]), (mesh, [Shard(1)]), (mesh, [Replicate()])]
    if dist.get_world_size() == 4:
        square = DeviceMesh(device.type, [[0, 1], [2, 3]])
        divisions += [(square, [first, Shard(0)]) for first in (Replicate(), Shard(0), Shard(1))]
    torch.manual_seed(0)
    for division in divisions:
        check_muon(*division, device)
        check_conversion(*division, device)
    start = GPT(GPTConfig(20, 8, 1, 16, 2)).to(device, torch.bfloat16)
    check_replicas_stay_equal(start)
    if device.type == "cpu":  # Attention on a GPU sums its gradients in no fixed order.
        check_a_distributed_checkpoint(start, mesh, sys.argv[2])
    dist.barrier()
    dist.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    main()
