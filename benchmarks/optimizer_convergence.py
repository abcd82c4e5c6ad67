"""Trains the GPT example's model on a text with each optimizer, from the same weights and on the same batches.

`memory` compares the ways to train in bfloat16. `muon` gives the time that AdamW and Muon take to reach one loss.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from examples import gpt_lm
from fastops.models import GPT, GPTConfig

# So few tokens a step that a megabyte of text is not learnt by heart, after which validation losses say little.
BATCH = 16
CHECKS = 20
BFLOAT16_RUNS = {
    "master weights": {"master_weights": True},
    "plain bfloat16": {},
    "stochastic rounding": {"stochastic_rounding": True},
    "stochastic rounding, 8-bit state": {"stochastic_rounding": True, "state_bits": 8},
}


class Check(NamedTuple):
    step: int
    seconds: float  # of training alone
    loss: float


def train(
    start: GPT, make: Callable[[GPT], torch.optim.Optimizer], corpus: gpt_lm.Corpus, steps: int, seed: int
) -> tuple[list[Check], float]:
    """The validation losses, and the bytes of state for each parameter."""
    model, device, length = copy.deepcopy(start), corpus.training.device, start.config.context_length
    optimizer, checks, seconds = make(model), [], 0.0
    torch.manual_seed(seed)
    began = time.perf_counter()
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = gpt_lm.learning_rate(step, steps)
        with gpt_lm.mixed_precision(device):
            loss = model(*gpt_lm.random_batch(corpus.training, BATCH, length))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) * CHECKS // steps > step * CHECKS // steps:
            loss.item()  # This waits for the GPU.
            seconds += time.perf_counter() - began
            # In float32, since bfloat16 would round the loss by nearly as much as the runs differ.
            judged = copy.deepcopy(model).float()
            checks.append(Check(step + 1, seconds, gpt_lm.evaluate(judged, corpus.validation, length)))
            began = time.perf_counter()
    state = sum(x.nbytes for each in optimizer.state.values() for x in each.values() if isinstance(x, torch.Tensor))
    return checks, state / sum(parameter.numel() for parameter in model.parameters())


def compare_memory(model: GPT, corpus: gpt_lm.Corpus, steps: int, seed: int) -> None:
    baseline = None
    for name, options in BFLOAT16_RUNS.items():
        make = partial(gpt_lm.make_optimizer, "adamw", max_grad_norm=1.0, **options)
        checks, state_bytes = train(model.bfloat16(), make, corpus, steps, seed)
        loss = checks[-1].loss
        baseline = baseline or loss
        print(f"{name:<34}{state_bytes:6.2f} bytes of state, loss {loss:.4f} ({loss / baseline - 1:+.2%})", flush=True)


def compare_muon(model: GPT, corpus: gpt_lm.Corpus, steps: int, seed: int) -> None:
    runs = {}
    for name in gpt_lm.OPTIMIZERS:
        make = partial(gpt_lm.make_optimizer, name, max_grad_norm=1.0)
        train(model, make, corpus, 2, seed)  # This builds the kernels.
        runs[name] = train(model, make, corpus, steps, seed)[0]
    target = max(min(check.loss for check in checks) for checks in runs.values())
    for name, checks in runs.items():
        first = next(check for check in checks if check.loss <= target)
        print(
            f"{name}: {target:.4f} after {first.step} steps and {first.seconds:.1f} s; {checks[-1].loss:.4f} at the end"
        )


def main() -> None:
    comparisons = {"memory": compare_memory, "muon": compare_muon}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimizer_convergence", description=__doc__)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("data", type=Path, help="a text file in UTF-8")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="default: cuda if there is a GPU, otherwise cpu")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    device = gpt_lm.choose_device(arguments.device)
    corpus = gpt_lm.Corpus(gpt_lm.read_text(arguments.data, "utf-8"), device)
    run = gpt_lm.GPU_RUN if device.type == "cuda" else gpt_lm.CPU_RUN
    length = min(run["context_length"], len(corpus.validation) - 1)
    torch.manual_seed(arguments.seed)
    model = GPT(GPTConfig(len(corpus.alphabet), length, run["layers"], run["width"], run["heads"])).to(device)
    comparisons[arguments.comparison](model, corpus, arguments.steps, arguments.seed + 1)


if __name__ == "__main__":
    main()
