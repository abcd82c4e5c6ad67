"""One of two ranks. It trains once straight through, and once with a Ctrl-C that only the second rank gets."""

import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_module

import fastops
from fastops.monitor import RunError, TrainingRun


def train(folder, resume=False, stop_in_step=None):
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = fastops.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=3, shuffle=True)
    with TrainingRun(folder, resume=resume, model=model, optimizer=optimizer) as run:
        for batch in run.batches(loader, epochs=2):
            (loss := model(torch.dropout(batch, 0.5, True)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if run.step + 1 == stop_in_step and dist.get_rank() == 1:
                signal.raise_signal(signal.SIGINT)
            run.finish_step(loss=loss)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    train(folder / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(folder / "stopped", stop_in_step=4)
    train(folder / "stopped", resume=True)
    sharded = distribute_module(torch.nn.Linear(4, 1), init_device_mesh("cpu", (2,)))
    with pytest.raises(RunError, match="the model is sharded"):
        TrainingRun(folder / "sharded", model=sharded)
    with pytest.raises(fastops.checkpoint.CheckpointError, match=r"model/weight is a DTensor.*torch\.distributed"):
        fastops.checkpoint.save(folder / "sharded.npz", step=0, model=sharded)
    dist.barrier()
    dist.destroy_process_group()
