"""Where a step's time goes, and how far each op is from the card's limit."""

import gzip
import json
import os
import tempfile
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from fastops.monitor import breakdown, ceilings, devices, trace
from fastops.monitor.breakdown import Row
from fastops.monitor.recording import recorded_work
from fastops.ops.core.cost import Work
from fastops.ops.core.torch_internals import is_profiling


class Profile:
    """What `profile` returns. Its results can be read once its block has ended."""

    def __init__(self, device: devices.DeviceLike = None) -> None:
        self._device = devices.resolve(device)
        self._is_gpu = self._device.type == "cuda"
        self._milliseconds: float | None = None

    def __enter__(self) -> "Profile":
        if is_profiling():
            raise RuntimeError(
                "fastops.profile: torch allows one profiler at a time, and yours or a RunLog's is running"
            )
        if self._milliseconds is not None:
            raise RuntimeError("fastops.profile: this profile has been taken; call fastops.profile() for another")
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._is_gpu]
        self._wait_for_device()
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")  # There is only one.
            self._profiler = stack.enter_context(torch.profiler.profile(activities=activities))
            self._work = stack.enter_context(recorded_work())
            self._wait_for_device()  # The first traced call sets up CUPTI's buffers.
            self._running = stack.pop_all()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._running:
            self._wait_for_device()
            self._milliseconds = (time.perf_counter() - self._start) * 1e3

    @property
    def milliseconds(self) -> float:
        """The block's time by the clock, until the device had finished."""
        if self._milliseconds is None:
            raise RuntimeError("fastops.profile: read the results after the `with` block")
        return self._milliseconds

    @property
    def idle_milliseconds(self) -> float:
        return breakdown.idle_milliseconds(self.rows, self.milliseconds)

    @cached_property
    def rows(self) -> list[Row]:
        """One for each op or foreign kernel, the slowest first."""
        events = json.loads(self._trace.decode(errors="replace"), strict=False)["traceEvents"]
        usage = trace.gpu_usage(events, self._device.index) if self._is_gpu else trace.cpu_usage(events)
        if self._is_gpu and self._work and not usage:
            warnings.warn(
                f"fastops.profile: ops ran, but no kernel was traced on {self._device}: pass their device,"
                " or check that no other tool holds CUPTI",
                stacklevel=3,
            )
        rows = [Row(*owner, used.calls, used.microseconds / 1e3) for owner, used in usage.items()]
        rated = [self._with_rates(row, self._work.get(row.name, [])) if row.is_ours else row for row in rows]
        return sorted(rated, key=lambda row: -row.milliseconds)

    def table(self) -> str:
        return f"{devices.name_of(self._device)}\n{breakdown.table(self.rows, self.milliseconds, self._is_gpu)}"

    def __str__(self) -> str:
        return repr(self) if self._milliseconds is None else self.table()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """For Perfetto or chrome://tracing. A name that ends in .gz is compressed."""
        file = Path(os.path.expanduser(path))
        file.write_bytes(gzip.compress(self._trace) if file.suffix == ".gz" else self._trace)

    def _wait_for_device(self) -> None:
        if self._is_gpu:
            torch.cuda.synchronize(self._device)

    @cached_property
    def _trace(self) -> bytes:
        """torch exports a trace only once."""
        _ = self.milliseconds  # Refuses an unfinished profile.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            return path.read_bytes()

    def _with_rates(self, row: Row, calls: list[Work]) -> Row:
        # A compiled graph calls ops past the recording, and work that was not seen would understate the rate.
        if len(calls) < row.calls or row.milliseconds == 0 or any(call.is_upper_bound for call in calls):
            return row
        row = replace(row, flops=sum(call.flops for call in calls), bytes=sum(call.bytes for call in calls))
        if not self._is_gpu:
            return row
        flop_rate = partial(ceilings.flops_per_second, self._device)
        try:
            byte_rate = ceilings.bytes_per_second(self._device)
            bound, share = breakdown.against_ceilings(calls, row.milliseconds, flop_rate, byte_rate)
        except torch.OutOfMemoryError:
            warnings.warn("fastops.profile: measuring the card's ceilings needs 512 MiB of free memory", stacklevel=1)
            return row
        return replace(row, bound=bound, of_ceiling=share)


def profile(device: devices.DeviceLike = None) -> Profile:
    """Profiles a `with` block on `device`: by default the current GPU, or the CPU if there is none."""
    return Profile(device)
