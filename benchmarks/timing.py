"""The clocks. Contestants take turns, so that they share the card's temperature."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

Runner = Callable[[], Any]
Samples = dict[str, list[float]]  # each contestant's times, in milliseconds

_FLUSH_BYTES = 256 << 20
# A few milliseconds, in which the host queues the whole of the call that is timed.
_HEAD_START_CLOCKS = 6_000_000


def medians(samples: Samples) -> dict[str, float]:
    return {who: statistics.median(times) for who, times in samples.items()}


def time_on_gpu(runners: dict[str, Runner], repeats: int = 15, head_start: int = _HEAD_START_CLOCKS) -> Samples:
    """Single calls, each on a flushed L2."""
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
    return {who: [start.elapsed_time(stop) for start, stop in pairs] for who, pairs in events.items()}


def wall_clock(run: Runner, steps: int = 10) -> float:
    """The milliseconds of one call among several."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / steps


def time_by_wall_clock(runners: dict[str, Runner], rounds: int = 3, steps: int = 10) -> Samples:
    times = [{who: wall_clock(run, steps) for who, run in runners.items()} for _ in range(rounds)]
    return {who: [each[who] for each in times] for who in runners}


def time_on_host(runners: dict[str, Runner], rounds: int, calls: int) -> Samples:
    """How long it takes to queue one call. The queue starts empty, and is too short to fill."""
    times: Samples = {who: [] for who in runners}
    for _ in range(rounds):
        for who, run in runners.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            times[who].append((time.perf_counter() - start) * 1e3 / calls)
    return times


def host_microseconds() -> float:
    """What this host takes to launch `torch.relu`. Hosts differ twofold, which decides a step that they limit."""
    return 1e3 * medians(time_on_host({"relu": torch.ones(8, device="cuda").relu}, 9, 200))["relu"]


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
