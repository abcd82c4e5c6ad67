"""A step that is bound by its launches, replayed as a CUDA graph."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import fastops
from benchmarks.harness import OURS, Deferred, Race, Runner
from benchmarks.steps import WORKLOADS, training_step
from benchmarks.twin import PlainGPT
from fastops.models import GPT


def captured_step(model: torch.nn.Module, optimizer_class: type[torch.optim.AdamW], *data: Tensor) -> Runner:
    optimizer = optimizer_class(model.parameters(), lr=3e-4, fused=True, capturable=True)

    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return partial(fastops.capture(step, *data, state=[model, optimizer]), *data)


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
        OURS: captured_step(model, fastops.optim.AdamW, *data),
        "eager": training_step(PlainGPT(model), torch.optim.AdamW, *data),
        "compile with graphs": graphed,
        # This one separates what the graph gains from what the kernels gain.
        "captured eager": captured_step(PlainGPT(model), torch.optim.AdamW, *data),
    }
    # The check then compares losses that three updates have led to.
    for step in 3 * list(runners.values()):
        step()
    return Race(name, runners, tolerance=2e-3, whole_step=True)


def races() -> Iterator[Deferred]:
    yield Deferred("captured tiny GPT step, 32x128 tokens", tiny_gpt)
