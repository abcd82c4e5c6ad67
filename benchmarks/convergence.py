"""Trains a GPT and its plain-PyTorch twin from the same weights on the same batches, and compares them."""

import argparse
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import fastops
from benchmarks.harness import require_gpu
from benchmarks.report import save_report
from benchmarks.twin import PlainGPT
from examples.gpt_lm import Corpus, evaluate, learning_rate, mixed_precision, random_batch, read_text
from fastops.models import GPT, GPTConfig

# So few tokens a step that a megabyte of text is not learnt by heart, after which validation losses say little.
BATCH, LENGTH, CHECKS = 16, 256, 4
STYLES: dict[str, dict[str, Any]] = {"gpt2": {"heads": 4}, "llama": {"heads": 4, "kv_heads": 2}}


def train(model: torch.nn.Module, corpus: Corpus, steps: int) -> list[tuple[int, float, float]]:
    """At even intervals: the step, the validation loss, and the peak MiB of the steps since the check before."""
    is_ours = isinstance(model, GPT)
    optimizer = (fastops.optim if is_ours else torch.optim).AdamW(
        model.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True
    )
    torch.manual_seed(1)
    checks = []
    for first, end in pairwise(steps * check // CHECKS for check in range(CHECKS + 1)):
        torch.cuda.reset_peak_memory_stats()
        for step in range(first, end):
            optimizer.param_groups[0]["lr"] = learning_rate(step, steps)
            with mixed_precision(corpus.training.device):
                loss = model(*random_batch(corpus.training, BATCH, LENGTH))
            loss.backward()
            (fastops.optim if is_ours else torch.nn.utils).clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        memory = torch.cuda.max_memory_allocated() / 2**20
        checks.append((end, evaluate(model, corpus.validation, LENGTH), memory))
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("data", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--style", choices=STYLES, help="default: both")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for convergence.json")
    arguments = parser.parse_args()
    require_gpu()
    corpus = Corpus(read_text(arguments.data), torch.device("cuda"))
    checks = []
    for style in [arguments.style] if arguments.style else STYLES:
        torch.manual_seed(0)
        model = GPT(GPTConfig(len(corpus.alphabet), LENGTH, layers=4, width=256, style=style, **STYLES[style])).cuda()
        runs = [train(each, corpus, arguments.steps) for each in (model, PlainGPT(model))]
        for (step, ours, memory), (_, plain, _) in zip(*runs, strict=True):
            print(f"{style}, step {step}: fastops {ours:.4f} in {memory:.1f} MiB, PyTorch {plain:.4f}")
            checks.append({"style": style, "step": step, "fastops": ours, "PyTorch": plain, "peak_mib": memory})
    save_report(arguments.out / "convergence.json", {"text": arguments.data.name, "validation_losses": checks})


if __name__ == "__main__":
    main()
