"""Checks a result, then times it beside its peers, in turns, so that they share the card's temperature."""

import argparse
import gc
import json
import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
from torch import Tensor

from fastops.monitor.recording import recorded_work

OURS = "fastops"
Runner = Callable[[], Any]

_FLUSH_BYTES = 256 << 20
# A few milliseconds, in which the host queues the whole of the call that is timed.
_HEAD_START_CLOCKS = 6_000_000


@dataclass
class Race:
    """The first runner is ours, and the second gives the result that ours must match."""

    name: str
    runners: dict[str, Runner]
    group: str = ""  # The races of a group get a geometric mean.
    flops: float = 0
    bytes: float = 0
    tolerance: float = 2e-2
    whole_step: bool = False  # timed by the wall clock, the host's share included


@dataclass
class Deferred:
    """A race whose contestants are costly to build, and are built only if it is picked."""

    name: str
    build: Callable[[str], "Race | Result"]  # a result, from one that does its own timing


@dataclass
class Result:
    name: str
    group: str
    flops: float
    bytes: float
    milliseconds: dict[str, float]
    peak_mib: dict[str, float] = field(default_factory=dict)

    def speedup(self, peer: str) -> float:
        return self.milliseconds[peer] / self.milliseconds[OURS]


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("benchmarks: no GPU was found")


def save_report(path: Path, report: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1) + "\n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="PATTERN", help="run only the races whose name matches")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for SUITE.json")
    parser.add_argument("--profile", action="store_true", help="list the kernels in SUITE.txt; this slows later races")


def save_results(path: Path, results: Sequence[Result], profiles: Sequence[str] | None = None) -> None:
    """Called after each race, so that a suite which is cut short keeps what it has."""
    setting = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    save_report(path, {**setting, "results": [asdict(result) for result in results]})
    if profiles:
        path.with_suffix(".txt").write_text("\n\n".join(profiles) + "\n")


def random(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype).mul_(scale).requires_grad_()


def work_of(run: Runner, unit: str) -> int:
    """The "flops" or "bytes" of one run, as the ops that it calls state them."""
    with recorded_work() as calls:
        run()
    return sum(getattr(work, unit) for of_op in calls.values() for work in of_op)


def forward_and_backward(
    name: str,
    functions: dict[str, Callable[..., Tensor]],
    inputs: Sequence[Tensor],
    work: tuple[float, float] | None = None,
    unit: str = "flops",
    group: str = "",
) -> Iterator[Race]:
    """A race for forward, and one for all the gradients. `work` replaces the ops' own figure for each."""
    # Backward is timed many times over one graph, so a compiled one must not reuse what it saved.
    with torch._functorch.config.patch(donated_buffer=False):
        forward = {who: (lambda function=function: function(*inputs)) for who, function in functions.items()}
        amount = work[0] if work else work_of(forward[OURS], unit)
        yield Race(f"{name} forward", forward, group and f"{group} forward", **{unit: amount})
        outputs = {who: run() for who, run in forward.items()}
        grad = torch.randn_like(outputs[OURS])
        backward = {
            who: (lambda output=output: torch.autograd.grad(output, inputs, grad, retain_graph=True))
            for who, output in outputs.items()
        }
        amount = work[1] if work else work_of(backward[OURS], unit)
        yield Race(f"{name} backward", backward, group and f"{group} backward", **{unit: amount})


def with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor | None = None) -> Runner:
    def run() -> tuple[Tensor, ...]:
        output = function(*inputs)
        return output, *torch.autograd.grad(output, inputs, grad)

    return run


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialised to one shape, which is its fastest form."""
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=False)


def check(race: Race) -> None:
    ours, peer = (run() for run in list(race.runners.values())[:2])
    for mine, theirs in zip(*([x] if isinstance(x, Tensor) else x for x in (ours, peer)), strict=True):
        mine, theirs = mine.detach(), theirs.detach()
        wide = torch.promote_types(torch.result_type(mine, theirs), torch.float32)
        error = float((mine - theirs).norm(dtype=wide) / theirs.norm(dtype=wide))
        if not error <= race.tolerance:
            raise AssertionError(f"{race.name}: our result differs from the peer's by {error:.2g} of its norm")


def time_on_gpu(
    runners: dict[str, Runner], repeats: int = 15, head_start: int = _HEAD_START_CLOCKS
) -> dict[str, float]:
    """The median milliseconds of single calls, each on a flushed L2."""
    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {who: [] for who in runners}
    for _ in range(repeats):
        for who, run in runners.items():
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(head_start)
            flush.sum()
            start.record()
            run()
            stop.record()
            events[who].append((start, stop))
    torch.cuda.synchronize()
    return {who: statistics.median(start.elapsed_time(stop) for start, stop in pairs) for who, pairs in events.items()}


def wall_clock(run: Runner, steps: int = 10) -> float:
    """The milliseconds of one call among several."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / steps


def time_by_wall_clock(runners: dict[str, Runner], rounds: int = 3, steps: int = 10) -> dict[str, float]:
    times = [{who: wall_clock(run, steps) for who, run in runners.items()} for _ in range(rounds)]
    return {who: statistics.median(each[who] for each in times) for who in runners}


def kernel_spans(run: Runner) -> list[tuple[float, float, str]]:
    """The microseconds at which each kernel starts and ends. The profiler stays attached, and slows later launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    kernels = [each for each in profile.events() if each.device_type == torch.profiler.DeviceType.CUDA]
    return sorted((each.time_range.start, each.time_range.end, each.name) for each in kernels)


def kernel_table(run: Runner) -> str:
    """The GPU's time in one call, by kernel. One that starts early counts from the end of the one before."""
    times, calls, busy_until = Counter[str](), Counter[str](), 0.0
    for start, end, name in kernel_spans(run):
        for row in ("in all", name):
            times[row] += max(end - max(start, busy_until), 0) / 1e3
            calls[row] += 1
        busy_until = max(busy_until, end)
    return "\n".join(f"{ms:9.3f} ms {calls[name]:5}x  {name[:200]}" for name, ms in times.most_common())


def peak_mib(run: Runner) -> float:
    """What one call adds to the memory that is already in use."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def run_race(race: Race | Deferred, profiles: list[str] | None = None) -> Result:
    if isinstance(race, Deferred):
        gc.collect()  # A model of the race before may be in a cycle.
        built = race.build(race.name)
        return built if isinstance(built, Result) else run_race(built, profiles)
    check(race)
    for run in race.runners.values():
        run(), run()
    memory = {who: round(peak_mib(run), 1) for who, run in race.runners.items()}
    times = (time_by_wall_clock if race.whole_step else time_on_gpu)(race.runners)
    if profiles is not None:
        profiles += [f"{race.name}, {who}\n{kernel_table(run)}" for who, run in race.runners.items()]
    return Result(
        race.name, race.group, race.flops, race.bytes, {who: round(ms, 5) for who, ms in times.items()}, memory
    )


def table_row(result: Result) -> str:
    ours = result.milliseconds[OURS]
    rate = (
        f"{result.flops / ours / 1e9:5.0f} TFLOP/s"
        if result.flops
        else f"{result.bytes / ours / 1e9:5.2f} TB/s"
        if result.bytes
        else ""
    )
    peers = "  ".join(f"{result.speedup(who):5.2f}x {who}" for who in result.milliseconds if who != OURS)
    return f"{result.name:<50}{ours:9.4f} ms  {rate:<14}{peers}"


def group_rows(results: Sequence[Result]) -> Iterator[str]:
    for group in dict.fromkeys(result.group for result in results if result.group):
        members = [result for result in results if result.group == group]
        peers = [who for who in members[0].milliseconds if who != OURS and all(who in m.milliseconds for m in members)]
        means = {who: math.prod(m.speedup(who) for m in members) ** (1 / len(members)) for who in peers}
        yield f"{'geometric mean, ' + group:<78}" + "  ".join(f"{mean:5.2f}x {who}" for who, mean in means.items())
