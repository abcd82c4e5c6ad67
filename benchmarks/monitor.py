"""On the GPT-2 124M step: what logging costs, and whether the profiler's times add up to the step's."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import fastops
from benchmarks.harness import require_gpu, token_ids
from benchmarks.report import save_report
from benchmarks.steps import WORKLOADS, training_step
from benchmarks.timing import Runner, medians, time_on_gpu
from fastops.models import GPT
from fastops.monitor import Profile, RunLog

STEPS = 40  # over a second, so that each round has its share of writing and of reading the gauges
WHOLE_STEP_CLOCKS = 200_000_000  # enough for the host to queue a step
PROFILE_EVERY = 1000  # as in TrainingRun


def milliseconds_per_step(step: Callable[[int], object], steps: int = STEPS) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for number in range(steps):
        step(number)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / steps


def logged(step: Runner, tokens: int) -> tuple[float, float]:
    """The milliseconds of a logged step, and those that the host spends in the log."""
    in_log = []

    def logged_step(number: int) -> None:
        loss, start = step(), time.perf_counter()
        log.step(number, loss=loss, learning_rate=3e-4, items=tokens)
        in_log.append(time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder, RunLog(folder) as log:
        return milliseconds_per_step(logged_step), 1e3 * statistics.mean(in_log)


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
    require_gpu()

    config, batch = WORKLOADS["GPT-2 124M"]
    data = token_ids(config.vocab_size, 2, batch, config.context_length)
    step, replay = (
        training_step(GPT(config).cuda(), fastops.optim.AdamW, *data, captured) for captured in (False, True)
    )
    step(), replay()
    # A replay's time is steady enough to show 1%. The host's is not, so its share is timed directly.
    rounds = [
        (milliseconds_per_step(lambda _: replay()), logged(replay, data[0].numel())[0]) for _ in range(arguments.rounds)
    ]
    plain, with_log = map(statistics.median, zip(*rounds, strict=True))
    uncaptured, in_log = logged(step, data[0].numel())
    on_gpu = medians(time_on_gpu({"step": step}, repeats=5, head_start=WHOLE_STEP_CLOCKS))["step"]

    profile = profiled(step)  # The first one also starts CUPTI and measures the ceilings.
    with_profile = milliseconds_per_step(lambda _: profiled(step), steps=2)
    total = sum(row.milliseconds for row in profile.rows)
    report = {
        "step_ms": plain,
        "logged_step_ms": with_log,
        "logging_cost": statistics.median(with_log / plain - 1 for plain, with_log in rounds),
        "uncaptured_step_ms": uncaptured,
        "host_ms_in_log": in_log,
        "profiled_step_ms": with_profile,
        "profiling_cost": (with_profile / plain - 1) / PROFILE_EVERY,
        "gpu_ms_by_events": on_gpu,
        "gpu_ms_by_ops": total,
    }
    print(profile)
    print(f"logging replays: {plain:.3f} ms a step without, {with_log:.3f} ms with: {report['logging_cost']:+.2%}")
    print(f"uncaptured: {in_log:.3f} ms of the host's time in a step of {uncaptured:.1f} ms: {in_log / uncaptured:.2%}")
    print(f"a profiled step: {with_profile:.0f} ms; one in {PROFILE_EVERY} costs {report['profiling_cost']:+.2%}")
    print(f"GPU time: {on_gpu:.3f} ms by events, {total:.3f} ms by the ops' times: {total / on_gpu - 1:+.2%}")
    save_report(arguments.out / "monitor.json", report)


if __name__ == "__main__":
    main()
