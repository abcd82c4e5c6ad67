"""A step that is bound by its launches, replayed as a CUDA graph."""

from collections.abc import Iterator

import torch

import fastops
from benchmarks.harness import OURS, Deferred, Race
from benchmarks.steps import WORKLOADS, training_step
from benchmarks.twin import PlainGPT
from fastops.models import GPT


def tiny_gpt(name: str) -> Race:
    config, batch = WORKLOADS["tiny GPT"]
    model = GPT(config).cuda()
    data = torch.randint(config.vocab_size, (2, batch, config.context_length), device="cuda")
    graphed = training_step(
        torch.compile(PlainGPT(model), mode="reduce-overhead", dynamic=False), torch.optim.AdamW, *data
    )
    # Inductor frees cuBLAS's workspaces as it records, so it must be done before any other graph holds one.
    for _ in range(4):
        graphed()
    runners = {
        OURS: training_step(model, fastops.optim.AdamW, *data, captured=True),
        "eager": training_step(PlainGPT(model), torch.optim.AdamW, *data),
        "compile with graphs": graphed,
        # This one separates what the graph gains from what the kernels gain.
        "captured eager": training_step(PlainGPT(model), torch.optim.AdamW, *data, captured=True),
    }
    # The check then compares losses that three updates have led to.
    for step in 3 * list(runners.values()):
        step()
    return Race(name, runners, tolerance=2e-3, whole_step=True)


def races() -> Iterator[Deferred]:
    yield Deferred("captured tiny GPT step, 32x128 tokens", tiny_gpt)
