"""What gpt_lm.py needs under torchrun. In a process on its own, nothing here has any effect."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fastops.models import GPT


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1


def is_first() -> bool:
    return not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"


def join(device: torch.device) -> torch.device:
    """Meets the other ranks, and returns this one's device. From here on only the first rank prints."""
    if not dist.is_torchelastic_launched():
        return device
    backend = "gloo"
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        if device.index is None and int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus:
            backend = "nccl"  # It refuses ranks that share a GPU.
        if device.index is None:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    if not is_first():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    print(f"ranks: {count()}, over {backend}")
    return device


@contextlib.contextmanager
def spread(model: GPT, *, shard: bool) -> Iterator[torch.nn.Module]:
    """Gives the module to train. Afterwards `model` has the trained weights, and only the first rank goes on."""
    if not dist.is_initialized():
        if shard:
            sys.exit("gpt_lm: --fsdp needs torchrun, as in: torchrun --standalone --nproc-per-node 2 gpt_lm.py --fsdp")
        yield model
        return
    torch.manual_seed(dist.get_rank())  # The ranks have made the same weights, and now draw different batches.
    if shard:
        with _sharded(model) as sharded:
            yield sharded
    else:
        yield torch.nn.parallel.DistributedDataParallel(model)
    dist.barrier()
    dist.destroy_process_group()
    if not is_first():
        os._exit(0)  # Python may abort if it shuts down while gloo's threads still free their tensors.


@contextlib.contextmanager
def _sharded(model: GPT) -> Iterator[GPT]:
    from torch.distributed.fsdp import fully_shard  # It takes a second, which a single process is spared.

    device, sharded = model.head.weight.device, copy.deepcopy(model)
    model.cpu()
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # The default mesh would trade gloo for NCCL.
    units = [fully_shard(module, mesh=mesh) for module in (*sharded.blocks, sharded)]
    yield sharded
    for unit in units:
        unit.unshard()
    model.to(device).load_state_dict(dict(sharded.named_parameters(remove_duplicate=False)))
