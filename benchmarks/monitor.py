"""On the GPT-2 124M step: what logging costs, and whether the profiler's times add up to the step's."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import fastops
from benchmarks.harness import Runner, time_on_gpu
from benchmarks.steps import WORKLOADS, training_step
from fastops.models import GPT
from fastops.monitor import Profile, RunLog

STEPS = 40  # over a second, so that each round has its share of writing and of reading the gauges
PROFILE_EVERY = 1000  # as in TrainingRun


def milliseconds_per_step(step: Callable[[int], object], steps: int = STEPS) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for number in range(steps):
        step(number)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / steps


def logged(step: Runner, tokens: int) -> float:
    with tempfile.TemporaryDirectory() as folder, RunLog(folder) as log:
        return milliseconds_per_step(lambda number: log.step(number, loss=step(), learning_rate=3e-4, items=tokens))


def profiled(step: Runner) -> Profile:
    with fastops.profile() as profile:
        step()
    assert profile.rows
    return profile


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.monitor", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help=f"of {STEPS} steps, with and without the log")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for monitor.json")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("benchmarks: no GPU was found")

    config, batch = WORKLOADS["GPT-2 124M"]
    data = torch.randint(config.vocab_size, (2, batch, config.context_length), device="cuda")
    step = training_step(GPT(config).cuda(), fastops.optim.AdamW, *data)
    milliseconds_per_step(lambda _: step())
    # In turns, and before any profile, since CUPTI may leave launches slower.
    rounds = [(milliseconds_per_step(lambda _: step()), logged(step, data[0].numel())) for _ in range(arguments.rounds)]
    plain, with_log = map(statistics.median, zip(*rounds, strict=True))
    on_gpu = time_on_gpu({"step": step}, repeats=9)["step"]

    profile = profiled(step)  # The first one also starts CUPTI and measures the ceilings.
    with_profile = milliseconds_per_step(lambda _: profiled(step), steps=2)
    total = sum(row.milliseconds for row in profile.rows)
    report = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "step_ms": plain,
        "logged_step_ms": with_log,
        "logging_cost": statistics.median(with_log / plain - 1 for plain, with_log in rounds),
        "profiled_step_ms": with_profile,
        "profiling_cost": (with_profile / plain - 1) / PROFILE_EVERY,
        "gpu_ms_by_events": on_gpu,
        "gpu_ms_by_ops": total,
    }
    print(profile)
    print(f"logging: {plain:.3f} ms a step without, {with_log:.3f} ms with: {report['logging_cost']:+.2%}")
    print(f"a profiled step: {with_profile:.0f} ms; one in {PROFILE_EVERY} costs {report['profiling_cost']:+.2%}")
    print(f"GPU time: {on_gpu:.3f} ms by events, {total:.3f} ms by the ops' times: {total / on_gpu - 1:+.2%}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "monitor.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
