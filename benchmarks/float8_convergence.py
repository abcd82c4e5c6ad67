"""Trains a GPT under each FP8 recipe beside its bfloat16 twin, on the sources of the installed Python packages.

All start from the same weights and see the same batches, each only once. A second bfloat16 run has other weights and
another order, and shows how much of a gap is chance.
"""

import argparse
import random
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastops
from benchmarks.harness import require_gpu
from benchmarks.report import save_report
from examples.gpt_lm import learning_rate, mixed_precision
from fastops.models import GPT, GPTConfig

RUNS = {"bfloat16": (False, 0), "tensorwise": ("tensorwise", 0), "rowwise": ("rowwise", 0), "second seed": (False, 1)}
BATCH, LENGTH, VALIDATION_BATCHES, CHECKS = 16, 512, 64, 4
LEARNING_RATE_FACTOR = 0.4  # of the example's, whose model is narrower
_MOST_BYTES_OF_A_FILE = 32 << 10  # so that no generated table dominates


def source_bytes(count: int) -> Tensor:
    """Of files in a fixed random order, of which no two are equal."""
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(paths)
    text, seen = bytearray(), set()
    for path in paths:
        data = path.read_bytes()[:_MOST_BYTES_OF_A_FILE]
        text += b"" if data in seen else data
        seen.add(data)
        if len(text) >= count:
            return torch.frombuffer(text, dtype=torch.uint8)[:count]
    sys.exit(f"float8_convergence: the installed packages have {len(text):,} bytes of source, and it needs {count:,}")


class Run:
    """Its step is a CUDA graph, so that the host keeps up with all the runs at once."""

    def __init__(self, config: GPTConfig, float8: Any, seed: int, windows: Tensor) -> None:
        torch.manual_seed(seed)
        self.model = GPT(config, float8=float8).to(windows.device)
        self.order = torch.randperm(len(windows)).view(-1, BATCH).to(windows.device)
        options = {"betas": (0.9, 0.95), "weight_decay": 0.1, "max_grad_norm": 1.0}
        self.learning_rate = torch.zeros((), device=windows.device)
        self.optimizer = fastops.optim.AdamW(self.model.parameters(), self.learning_rate, **options)
        self.step = fastops.capture(self._step, windows[:BATCH].long(), state=[self.model, self.optimizer])

    def _loss(self, batch: Tensor) -> Tensor:
        with mixed_precision(batch.device):
            return self.model(batch[:, :-1], batch[:, 1:])

    def _step(self, batch: Tensor) -> Tensor:
        (loss := self._loss(batch)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def validate(self, windows: Tensor) -> float:
        """In training mode, so that an FP8 run is judged by its FP8 forward."""
        return float(torch.stack([self._loss(batch.long()) for batch in windows.split(BATCH)]).mean())


def train(config: GPTConfig, steps: int, device: str) -> dict[str, list[float]]:
    """Each run's validation losses, at even intervals."""
    count = (steps + VALIDATION_BATCHES) * BATCH
    windows = source_bytes(count * (config.context_length + 1)).view(count, -1).to(device)
    validation, windows = windows.split([VALIDATION_BATCHES * BATCH, steps * BATCH])
    runs = {name: Run(config, float8, seed, windows) for name, (float8, seed) in RUNS.items()}
    losses: dict[str, list[float]] = {name: [] for name in runs}
    for step in range(steps):
        for run in runs.values():
            run.learning_rate.fill_(LEARNING_RATE_FACTOR * learning_rate(step, steps))
            run.step(windows[run.order[step]].long())
        if (step + 1) * CHECKS // steps > step * CHECKS // steps:
            for name, run in runs.items():
                losses[name].append(run.validate(validation))
            twin = losses["bfloat16"][-1]
            gaps = [f"{name} {each[-1]:.4f} ({each[-1] / twin - 1:+.2%})" for name, each in losses.items()]
            print(f"step {step + 1}: {', '.join(gaps)}", flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.float8_convergence", description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--style", choices=("llama", "gpt2"), default="llama")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the report")
    arguments = parser.parse_args()
    require_gpu()
    config = GPTConfig(256, LENGTH, arguments.layers, width=768, heads=12, style=arguments.style)
    losses = train(config, arguments.steps, "cuda")
    report = {
        "steps": arguments.steps,
        "layers": arguments.layers,
        "style": arguments.style,
        "validation_losses": losses,
    }
    save_report(arguments.out / "float8_convergence.json", report)


if __name__ == "__main__":
    main()
