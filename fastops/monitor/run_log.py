"""Logs a training loop without making it wait, for the GPU or for the disk.

A step queues copies of its values to the host, and an event behind them. A later step finds the event done and hands
the numbers to a thread, which writes them. That thread makes no CUDA call, since one would spoil a graph capture.
"""

import atexit
import dataclasses
import numbers
import operator
import os
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.monitor import devices
from fastops.monitor.event_files import EventFiles, summary_writer_class
from fastops.monitor.gauges import Gauges
from fastops.monitor.log_file import FORMAT, VERSION, LogFile, Record, json_number
from fastops.monitor.outcome import HandledError, outcome
from fastops.monitor.profiler import Profile
from fastops.ops.core.checks import complaint, is_integer
from fastops.ops.core.torch_internals import is_profiling

Value = Tensor | float

_NAME = "monitor.RunLog"
_WRITE_SECONDS = 1.0
_STEPS_BEFORE_PROFILE = 10  # The first ones build kernels and fill the allocator.

Moment = torch.cuda.Event | float


class _Pending(NamedTuple):
    record: Record
    values: dict[str, Value]
    events: list[torch.cuda.Event]
    interval: tuple[Moment, Moment] | None
    items: Value | None


def _seconds(start: Any, stop: Any) -> float:
    return stop - start if isinstance(start, float) else start.elapsed_time(stop) / 1e3


def _on_its_way_to_the_host(name: str, value: Any) -> Value:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().to("cpu", non_blocking=True) if value.is_cuda else float(value.detach())
    if isinstance(value, numbers.Real):
        return float(value)
    got = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise TypeError(complaint(_NAME, name, got, "a real number, or a tensor that holds one"))


class RunLog:
    """Appends to `folder`/log.jsonl, which `fastops dashboard` shows.

    `optimizer` gives the learning rate, and `unit` names what `step` counts in `items`. With `profile_every`, the
    eleventh step is profiled, and one in that many from then on. With `tensorboard`, the folder gets event files too.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        unit: str = "samples",
        profile_every: int | None = None,
        device: devices.DeviceLike = None,
        tensorboard: bool = False,
    ) -> None:
        if profile_every is not None and not (is_integer(profile_every) and profile_every > 0):
            raise ValueError(complaint(_NAME, "profile_every", profile_every, "None or a positive integer"))
        if not isinstance(tensorboard, bool):
            raise TypeError(complaint(_NAME, "tensorboard", repr(tensorboard), "True or False"))
        self._device, self._optimizer, self._profile_every = devices.resolve(device), optimizer, profile_every
        self._gauges = Gauges(self._device)
        self._pending: deque[_Pending] = deque()
        self._finished: deque[Record] = deque()
        self._profile: Profile | None = None
        self._previous_end: Moment | None = None
        self._steps_seen = 0
        self._latest_step: int | None = None
        self._handled_error = HandledError()
        writer_class = tensorboard and summary_writer_class()  # It may be missing, so it comes before any file.
        self._file = LogFile(Path(folder))
        self._event_files = EventFiles(self._file.path.parent, writer_class) if tensorboard else None
        start = {
            "format": FORMAT,
            "version": VERSION,
            "name": self._file.path.parent.resolve().name if name is None else str(name),
            "unit": str(unit),
            "gpu": devices.name_of(self._device) if self._device.type == "cuda" else None,
            "gauge_problem": self._gauges.problem,
        }
        self._file.append([self._record("start", **start)])
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="fastops run log", daemon=True)
        self._writer.start()
        atexit.register(self._close_at_exit)

    def step(self, step: int, /, *, items: Value | None = None, **values: Value) -> None:
        """Call it once after each training step. The time between two calls gives the step time and the throughput."""
        if self._optimizer is not None:
            values = {"learning_rate": self._optimizer.param_groups[0]["lr"], **values}
        self._queue(step, values, items, ends_step=True)
        self._steps_seen += 1
        if self._profile:
            self._finish_profile(self._profile)
        if self._is_profile_due() and not is_profiling():
            self._profile, self._previous_end = Profile(self._device).__enter__(), None

    def record(self, step: int, /, **values: Value) -> None:
        """For occasional values, such as a validation loss. The step in which it is called is not timed."""
        self._queue(step, values, None, ends_step=False)
        self._previous_end = None

    def close(self) -> None:
        """Waits for the values that are still on the GPU, and writes them, and how the run ended."""
        self._close(None)

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._close(exception[1] if exception else None)

    def _close_at_exit(self) -> None:
        self._close(getattr(sys, "last_value", None))  # the exception that nobody caught

    def _close(self, error: BaseException | None) -> None:
        if self._closing.is_set():
            return
        atexit.unregister(self._close_at_exit)
        self._closing.set()
        self._writer.join()
        try:
            if self._profile:  # Its step never came.
                self._profile.__exit__()
            self._collect(wait=True)
        finally:
            self._write_finished(self._record("end", **outcome(error or self._handled_error.new())))
            self._file.close()
            if self._event_files:
                self._event_files.close()

    @staticmethod
    def _record(kind: str, **fields: Any) -> Record:
        return {"kind": kind, "time": round(time.time(), 3), **fields}

    def _queue(self, step: int, values: dict[str, Value], items: Value | None, ends_step: bool) -> None:
        if self._closing.is_set():
            raise RuntimeError(f"fastops.{_NAME}: the log is closed")
        if isinstance(step, Tensor) or not hasattr(step, "__index__"):
            raise TypeError(complaint(_NAME, "step", repr(step), "an integer"))
        gpus = {value.device for value in (items, *values.values()) if isinstance(value, Tensor) and value.is_cuda}
        gpus |= {self._device} if self._device.type == "cuda" else set()
        if gpus and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"fastops.{_NAME}: a graph cannot write a log; log after each replay")
        copies = {name: _on_its_way_to_the_host(name, value) for name, value in values.items()}
        items = None if items is None else _on_its_way_to_the_host("items", items)
        events = {
            gpu: torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(enable_timing=True)) for gpu in gpus
        }
        interval = None
        if ends_step:
            end = events.get(self._device, time.perf_counter())
            interval = None if self._previous_end is None else (self._previous_end, end)
            self._previous_end = end
        record = self._record("values", step=operator.index(step))
        if not ends_step:
            record["occasional"] = True
        self._pending.append(_Pending(record, copies, list(events.values()), interval, items))
        self._collect(wait=False)

    def _collect(self, wait: bool) -> None:
        while self._pending and (wait or all(event.query() for event in self._pending[0].events)):
            record, copies, events, interval, items = self._pending.popleft()
            for event in events if wait else []:
                event.synchronize()
            values = {name: float(value) for name, value in copies.items()}
            if interval and (seconds := _seconds(*interval)) > 0:
                values.setdefault("step_seconds", round(seconds, 9))
                if items is not None:
                    values.setdefault("throughput", round(float(items) / seconds, 3))
            self._finished.append({**record, "values": {name: json_number(value) for name, value in values.items()}})
            if self._latest_step is None or "occasional" not in record or record["step"] > self._latest_step:
                self._latest_step = record["step"]

    def _is_profile_due(self) -> bool:
        steps = self._steps_seen - _STEPS_BEFORE_PROFILE
        return self._profile_every is not None and steps >= 0 and steps % self._profile_every == 0

    def _finish_profile(self, profile: Profile) -> None:
        self._profile, self._previous_end = None, None  # Reading a trace takes time that is not the next step's.
        profile.__exit__()
        self._collect(wait=True)
        rows = [dataclasses.asdict(row) for row in profile.rows]
        self._finished.append(
            self._record("profile", step=self._latest_step, milliseconds=profile.milliseconds, rows=rows)
        )

    def _write_until_closed(self) -> None:
        while not self._closing.wait(_WRITE_SECONDS):
            self._write_finished()

    def _write_finished(self, *last: Record) -> None:
        step = self._latest_step  # Read first, so that its gauges follow its own record.
        records = [self._finished.popleft() for _ in range(len(self._finished))]
        if step is not None:
            records.append(self._record("gauges", step=step, values=self._gauges.read()))
        # Something is always written, so that a reader can tell a slow start from a dead process.
        self._file.append([*records, *last] or [self._record("heartbeat")])
        if self._event_files:
            self._event_files.append(records)
