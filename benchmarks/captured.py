"""Steps that are replayed as CUDA graphs, against the modes of torch.compile that record graphs too."""

from collections.abc import Iterator
from functools import partial

import torch

import fastops
from benchmarks.harness import Deferred, Race, token_ids
from benchmarks.report import OURS
from benchmarks.steps import WORKLOADS, training_step
from benchmarks.twin import PlainGPT
from fastops.models import GPT

UPDATES = 4  # Inductor has recorded its graphs after these.


def race(name: str, workload: str, mode: str, peer: str) -> Race:
    config, batch = WORKLOADS[workload]
    model, data = GPT(config).cuda(), token_ids(config.vocab_size, 2, batch, config.context_length)
    graphed = training_step(torch.compile(PlainGPT(model), mode=mode, dynamic=False), torch.optim.AdamW, *data)
    # Inductor frees cuBLAS's workspaces as it records, so it must be done before any other graph holds one.
    for _ in range(UPDATES):
        graphed()
    runners = {
        OURS: training_step(model, fastops.optim.AdamW, *data, captured=True),
        "eager": training_step(PlainGPT(model), torch.optim.AdamW, *data),
        # This one separates what the graph gains from what the kernels gain.
        "captured eager": training_step(PlainGPT(model), torch.optim.AdamW, *data, captured=True),
    }
    for step in UPDATES * list(runners.values()):
        step()
    return Race(name, runners | {peer: graphed}, tolerance=2e-3, whole_step=True)


def races() -> Iterator[Deferred]:
    for workload, mode, peer in (
        ("tiny GPT", "reduce-overhead", "compile with graphs"),
        ("GPT-2 124M", "max-autotune", "max-autotune"),
    ):
        config, batch = WORKLOADS[workload]
        name = f"captured {workload} step, {batch}x{config.context_length} tokens"
        yield Deferred(name, partial(race, workload=workload, mode=mode, peer=peer))
