"""Whole training steps: float32 weights, bfloat16 autocast and AdamW."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import fastops
from benchmarks.harness import Deferred, Race, compiled, token_ids
from benchmarks.report import OURS, Result
from benchmarks.timing import Runner, Samples, wall_clock
from benchmarks.twin import PlainGPT
from examples import gpt_lm
from fastops.models import GPT, GPTConfig

# The configuration, and the batch size.
WORKLOADS = {
    "GPT-2 124M": (GPTConfig(vocab_size=50304), 16),
    "Llama-style 124M": (GPTConfig(vocab_size=50304, style="llama", kv_heads=4), 16),
    "tiny GPT": (GPTConfig(vocab_size=128, context_length=128, layers=4, width=128, heads=4), 32),
}


def training_step(
    model: torch.nn.Module,
    optimizer_class: type[torch.optim.AdamW],
    tokens: Tensor,
    targets: Tensor,
    captured: bool = False,
) -> Runner:
    optimizer = optimizer_class(model.parameters(), lr=3e-4, fused=True, capturable=captured)

    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = fastops.capture(step, tokens, targets, state=[model, optimizer]) if captured else step
    return partial(run, tokens, targets)


def race(name: str, config: GPTConfig, batch: int, captured: bool) -> Race:
    model = GPT(config).cuda()
    data = token_ids(config.vocab_size, 2, batch, config.context_length)
    runners = {
        OURS: training_step(model, fastops.optim.AdamW, *data, captured),
        "eager": training_step(PlainGPT(model), torch.optim.AdamW, *data, captured),
        "compile": training_step(compiled(PlainGPT(model)), torch.optim.AdamW, *data, captured),
    }
    return Race(name, runners, tolerance=2e-3, whole_step=True, updates=3)


def in_each_mode(name: str, build: Callable[..., Race]) -> Iterator[Deferred]:
    """A mode holds for every contestant. The later ones take more of the host out of the step."""
    yield Deferred(name, partial(build, captured=False))
    with torch.autograd.set_multithreading_enabled(False):
        yield Deferred(f"{name}, one thread", partial(build, captured=False))
    yield Deferred(f"{name}, captured", partial(build, captured=True))


def example_loop(name: str, steps: int = 150) -> Result:
    """With its batches, schedule, clipping and run log, against our bare step over as long a run."""
    config, batch = WORKLOADS["GPT-2 124M"]
    length, text = config.context_length, token_ids(config.vocab_size, 1 << 20)
    bare = training_step(GPT(config).cuda(), fastops.optim.AdamW, *gpt_lm.random_batch(text, batch, length))
    samples: Samples = {OURS: [], "the bare step": []}
    bare()
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            speed = gpt_lm.train(GPT(config).cuda(), text, steps, batch, length, Path(folder), resume=False)
        samples[OURS].append(1e3 * batch * length / speed)
        samples["the bare step"].append(wall_clock(bare, steps))
    return Result.of(name, samples)


def races() -> Iterator[Deferred]:
    for name, (config, batch) in WORKLOADS.items():
        label = f"{name} step, {batch}x{config.context_length} tokens"
        yield from in_each_mode(label, partial(race, config=config, batch=batch))
    yield Deferred("GPT-2 124M in the loop of examples/gpt_lm.py", example_loop)
