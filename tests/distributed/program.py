"""Run by torchrun. Each rank checks its part of a distributed model against a whole one that it trains itself."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fastops
from examples import ranks
from tests.backend.running import compiled, rewrites, traced
from tests.cases import CASES
from tests.patching.comparison import assert_same, falls_back, ops_called, patched_copy, results_of
from tests.patching.language_models import loss_on, tiny_model, tokens


def my_part(whole, like):
    if not isinstance(like, DTensor):
        return whole
    return [*whole.chunk(dist.get_world_size()), whole[:0]][dist.get_rank()]


def assert_parts_agree(ours, wholes):
    for tensor, whole in zip(ours, wholes, strict=True):
        mine = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        torch.testing.assert_close(mine, my_part(whole, tensor), rtol=1e-4, atol=1e-5)


def sharded(whole, mesh):
    like = DTensor.from_local(whole, mesh, [Replicate()])
    return DTensor.from_local(my_part(whole, like).clone(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def check_optimizers(mesh, device):
    """On uneven and empty shards, beside an ordinary parameter, and across a checkpoint."""
    cases = [("AdamW", {"amsgrad": True}, 2.0), ("SGD", {"momentum": 0.9}, torch.inf), ("RMSprop", {}, 1.0)]
    for name, options, p in cases:
        wholes = [torch.randn(shape, device=device).requires_grad_() for shape in ((5, 3), (1, 4), (6,))]
        placers = [lambda x: sharded(x, mesh), lambda x: sharded(x, mesh), torch.clone]
        ours = [place(whole.detach()).requires_grad_() for place, whole in zip(placers, wholes, strict=True)]
        peer, state = getattr(torch.optim, name)(wholes, lr=0.1, **options), None
        for _ in range(3):
            optimizer = getattr(fastops.optim, name)(ours, lr=0.1, max_grad_norm=0.1, **options)
            if state:
                optimizer.load_state_dict(state)
            for parameter, whole, place in zip(ours, wholes, placers, strict=True):
                whole.grad = torch.randn_like(whole)
                parameter.grad = place(whole.grad)
            assert_same(fastops.optim.clip_grad_norm_(ours, 1.0, p), torch.nn.utils.clip_grad_norm_(wholes, 1.0, p))
            expected_norm = torch.nn.utils.clip_grad_norm_(wholes, 0.1)
            optimizer.step(), peer.step()
            assert_same(optimizer.grad_norm, expected_norm)
            state = optimizer.state_dict()
        assert_parts_agree(ours, wholes)
        assert all(isinstance(value, DTensor) != (key == "step") for key, value in optimizer.state[ours[0]].items())


def check_master_weights(mesh, device):
    ones = torch.ones(4, device=device)
    parameter = sharded(ones.bfloat16(), mesh).requires_grad_()
    optimizer = fastops.optim.SGD([parameter], lr=2**-10, master_weights=True)
    parameter.grad = sharded(ones.bfloat16(), mesh)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert_parts_agree([optimizer.state[parameter]["master_weight"]], [ones - 2**-9])


def check_tensor_parallelism(mesh):
    """A replica counts once, and partial gradients are summed."""
    parameter = torch.nn.Parameter(DTensor.from_local(torch.zeros(4), mesh, [Replicate()]))
    parameter.grad = DTensor.from_local(torch.full((4,), 1.0 + dist.get_rank()), mesh, [Partial()])
    assert fastops.optim.clip_grad_norm_(parameter, 100.0) == 6
    fastops.optim.SGD([parameter], lr=1.0).step()
    assert parameter.to_local().tolist() == [-3] * 4


def check_refusals(mesh):
    """Every tensor of every op in turn. A patched layer leaves a DTensor to PyTorch, as its weight or its input."""
    for case in CASES:
        tensors, call = case.small.make(torch.float32, "cpu")
        for chosen in tensors:
            inputs = [DTensor.from_local(x, mesh, [Replicate()]) if x is chosen else x for x in tensors]
            with pytest.raises(TypeError, match=r"fastops\.\w+: .* is a DTensor; expected a local tensor"):
                call(case.op, *inputs)

    activation = patched_copy(torch.nn.ReLU())
    with falls_back("it was given a DTensor"):
        for place in (Replicate(), Shard(1), Shard(2)):
            assert activation(distribute_tensor(-torch.ones(2, 8, 64), mesh, [place])).placements == (place,)
    norm = torch.nn.RMSNorm(4)
    norm.weight = torch.nn.Parameter(DTensor.from_local(torch.ones(4), mesh, [Replicate()]))
    assert fastops.patch(norm).left == {"": "its weight is a DTensor that FSDP does not manage"}


def check_flat_shards(device):
    """The first FSDP keeps a unit's weights as one flat shard, from which a fused loss must not read the head."""
    stock, ids = tiny_model("llama", device), tokens(device)
    expected = results_of(stock, loss_on({"input_ids": ids, "labels": ids}))
    for patch_first in (True, False):
        model = patched_copy(stock) if patch_first else copy.deepcopy(stock)
        model.zero_grad()
        model.lm_head = FullyShardedDataParallel(model.lm_head, device_id=device, use_orig_params=True)
        model = FullyShardedDataParallel(model, device_id=device, use_orig_params=True)
        if not patch_first:
            fastops.patch(model)
        (loss := model(ids, labels=ids).loss).backward()
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            assert_same({"loss": loss, **{name: p.grad for name, p in model.named_parameters()}}, expected)


def check_patched_llama(mesh, device):
    stock, ids = tiny_model("llama", device), tokens(device, batch=2 * dist.get_world_size())

    def shard(model, *more_units):
        for unit in (*model.model.layers, *[model.get_submodule(name) for name in more_units], model):
            fully_shard(unit, mesh=mesh)
        return model

    late = shard(copy.deepcopy(stock))
    fastops.patch(late)
    models = [shard(patched_copy(stock)), shard(patched_copy(stock), "lm_head"), late]
    models.append(torch.nn.parallel.DistributedDataParallel(patched_copy(stock)))
    mine = ids.chunk(dist.get_world_size())[dist.get_rank()]
    for model, batch in [(stock, ids), *[(model, mine) for model in models]]:
        optimizer = (torch.optim if model is stock else fastops.optim).SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_parts_agree(list(model.parameters()), list(stock.parameters()))

    models[0].gradient_checkpointing_enable()
    with falls_back():
        loss = models[0](mine, labels=mine).loss
        assert "FastopsNormedMlp" in ops_called(loss.backward), "a sharded layer was not fused and computed again"


def check_float8(mesh, device):
    """Each rank scales its own batch, so the whole model takes those batches in turn."""
    stock, count = tiny_model("llama", device), dist.get_world_size()
    batches = tokens(device, batch=2 * count).chunk(count)
    mine = batches[dist.get_rank()]
    for recipe in ("tensorwise", "rowwise"):
        with mock.patch("fastops.nn.float8.LEAST_SIZE", 8):
            whole, replica, shards = [patched_copy(stock, float8=recipe) for _ in range(3)]
            for model in (shards, late := copy.deepcopy(stock)):
                for unit in (*model.model.layers, model):
                    fully_shard(unit, mesh=mesh)
            assert len(fastops.patch(late, float8=recipe).float8) == 14
        for batch in batches:
            (whole(batch, labels=batch).loss / count).backward()
        for model in (shards, late, torch.nn.parallel.DistributedDataParallel(replica)):
            assert "fastops::float8_linear" in ops_called(model(mine, labels=mine).loss.backward)
            assert_parts_agree([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])


def check_backend(mesh, device):
    """DDP hands the backend a graph for each bucket, and FSDP2 one for each layer."""
    stock = tiny_model("llama", device, use_cache=False, intermediate_size=4096, initializer_range=0.05)
    ids = tokens(device, batch=2 * dist.get_world_size())
    shards = copy.deepcopy(stock)
    for unit in (*shards.model.layers, shards):
        fully_shard(unit, mesh=mesh)
    replicas = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(stock), bucket_cap_mb=1)
    mine = ids.chunk(dist.get_world_size())[dist.get_rank()]
    for model, run_of, batch in ((stock, lambda model: model, ids), (shards, compiled, mine), (replicas, traced, mine)):
        optimizer, run = torch.optim.SGD(model.parameters(), lr=0.1), run_of(model)
        for _ in range(2):
            run(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_parts_agree(list(model.parameters()), list(stock.parameters()))
        assert model is stock or (fastops.backend.report().graphs > 1 and "attention" in rewrites())


def main():
    device = ranks.join(torch.device(sys.argv[1]))
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    torch.manual_seed(0)
    check_optimizers(mesh, device)
    check_master_weights(mesh, device)
    if device.type == "cpu":  # DTensor's own collectives do not serve gloo on a GPU.
        check_tensor_parallelism(mesh)
        check_refusals(mesh)
        check_flat_shards(device)
    check_patched_llama(mesh, device)
    if device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9):
        check_float8(mesh, device)
    check_backend(mesh, device)
    dist.barrier()
    dist.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    main()
