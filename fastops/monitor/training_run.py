"""A run's folder: its log, its checkpoint, and stopping and resuming at the end of a step."""

import argparse
import itertools
import math
import numbers
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DistributedSampler

from fastops import checkpoint
from fastops.checkpoint import generators
from fastops.checkpoint.parts import Stateful, check_savable, checked_parts, gpus_of
from fastops.monitor.log_file import RunError
from fastops.monitor.ranks import Ranks
from fastops.monitor.run_log import RunLog, Value
from fastops.ops.core.checks import complaint

Batch = TypeVar("Batch")

_NAME, _CHECKPOINT = "monitor.TrainingRun", "checkpoint.npz"
_TAKEN_NAMES = {"step", "ranks", "restore_random"}  # The run's own keywords for `save` and `load`.


class _RandomStates:
    """Each rank's generators, now and at the start of the epoch."""

    def __init__(self, ranks: Ranks, gpus: list[torch.device]) -> None:
        self._ranks, self.gpus = ranks, gpus
        self.at_epoch_start = generators.capture(gpus)
        self.gather()

    def gather(self) -> None:
        self._by_rank = self._ranks.gather({"now": generators.capture(self.gpus), "epoch": self.at_epoch_start})

    def state_dict(self) -> list[dict[str, Any]]:
        return self._by_rank

    def load_state_dict(self, by_rank: list[dict[str, Any]]) -> None:
        if len(by_rank) != self._ranks.count:
            raise ValueError(f"the run had {len(by_rank)} processes, and now has {self._ranks.count}")
        self.at_epoch_start = by_rank[self._ranks.own]["epoch"]
        generators.restore(by_rank[self._ranks.own]["now"], self.gpus)


def _distributed_samplers(source: object) -> Iterator[DistributedSampler[Any]]:
    """One may lie inside a batch sampler, and its loader inside a Prefetcher."""
    if isinstance(source, DistributedSampler):
        yield source
    for name in ("loader", "batch_sampler", "sampler"):
        if (inner := getattr(source, name, None)) is not None:
            yield from _distributed_samplers(inner)


class TrainingRun:
    """Logs each step to `folder`, and saves `parts` there every `save_seconds`, on Ctrl-C or SIGTERM, and at the end.

    With no folder it only counts steps, so one loop serves both cases. In a process group, every rank makes one.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        *,
        resume: bool = False,
        save_seconds: float | None = 600.0,
        unit: str = "samples",
        profile_every: int | None = 1000,
        tensorboard: bool | Stateful = False,
        **parts: Stateful | None,
    ) -> None:
        if resume and folder is None:
            raise RunError("resuming needs the run's folder (--run-dir)")
        if not (save_seconds is None or isinstance(save_seconds, numbers.Real)):
            raise TypeError(complaint(_NAME, "save_seconds", repr(save_seconds), "a number or None"))
        if folder is not None and (taken := _TAKEN_NAMES & parts.keys()):
            raise TypeError(f"fastops.{_NAME}: a part cannot be named {min(taken)}")
        if not isinstance(tensorboard, bool):  # A part may have this name too.
            parts["tensorboard"], tensorboard = tensorboard, False
        self.step = 0  # how many are finished
        self._folder = None if folder is None else Path(folder)
        self._parts, self._save_seconds = checked_parts(parts), math.inf if save_seconds is None else save_seconds
        self._ranks = Ranks(alone=folder is None)
        self._random = _RandomStates(self._ranks, gpus_of(self._parts.values()))
        self._log: RunLog | None = None
        self._log_options: dict[str, Any] = {"unit": unit, "profile_every": profile_every, "tensorboard": tensorboard}
        self._signal, self._is_entered, self._process = 0, False, os.getpid()
        self._batch_thread: int | None = None  # set from when `batches` gives one until its step is finished
        self._is_save_waiting = False
        if self._folder:
            self._refuse_sharding()
            self._start_or_resume(self._folder / _CHECKPOINT, resume)
        self._first_step = self._saved_step = self.step
        self._saved_at = time.monotonic()

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Adds --run-dir and --resume."""
        parser.add_argument("--run-dir", type=Path, metavar="DIR", help="log and save there; Ctrl-C then saves first")
        parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in --run-dir")

    def __enter__(self) -> "TrainingRun":
        self._check_savable()
        with ExitStack() as stack:
            if self._folder and self._ranks.own == 0:
                optimizer = next((p for p in self._parts.values() if isinstance(p, torch.optim.Optimizer)), None)
                device = next(iter(self._random.gpus), "cpu")
                log = RunLog(self._folder, optimizer=optimizer, device=device, **self._log_options)
                self._log = stack.enter_context(log)
            if self._folder and threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._note_signal))
            self._cleanup, self._is_entered = stack.pop_all(), True
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._is_entered = False
        with self._cleanup:
            if failure is None:  # An exception may have left half a step behind.
                self._save_or_stop(is_due=True)

    def finish_step(self, *, items: Value | None = None, **values: Value) -> None:
        """Call it last in each step, with what `RunLog.step` takes. After Ctrl-C it raises KeyboardInterrupt.

        In a loop over `batches`, that and any save wait for the end of the loop's body.
        """
        if not self._is_entered:
            raise RuntimeError(f"fastops.{_NAME}: take steps inside its `with` block")
        self.step += 1
        if self._log:
            self._log.step(self.step, items=items, **values)
        if self.step == self._first_step + 1:  # Optimizers and lazy modules have their state only now.
            self._check_savable()
        # What follows in the body, such as validation or a scheduler's step, would not be repeated on resuming.
        self._is_save_waiting, self._batch_thread = self._batch_thread == threading.get_ident(), None
        if not self._is_save_waiting:
            self._save_if_due()

    def record(self, **values: Value) -> None:
        """As `RunLog.record`, at the current step."""
        if self._log:
            self._log.record(self.step, **values)

    def batches(self, loader: Iterable[Batch], epochs: int) -> Iterator[Batch]:
        """The batches that are left, one for each step. `loader` has a length, and shuffles by a global generator."""
        first_epoch, done = divmod(self.step, max(len(cast(Sized, loader)), 1))
        gpus = self._random.gpus
        for epoch in range(first_epoch, epochs):
            for sampler in _distributed_samplers(loader):
                sampler.set_epoch(epoch)
            now = generators.capture(gpus)
            if epoch == first_epoch and done:
                # The epoch starts again as it did then, and its finished batches are dropped.
                generators.restore(self._random.at_epoch_start, gpus)
                remaining = iter(loader)
                next(itertools.islice(remaining, done, done), None)
                generators.restore(now, gpus)
            else:
                self._random.at_epoch_start, remaining = now, iter(loader)
            for batch in remaining:
                self._batch_thread = threading.get_ident()
                yield batch
                if self._is_save_waiting and self._is_entered:
                    self._save_if_due()

    def _check_savable(self) -> None:
        if self._folder:
            check_savable(self._folder / _CHECKPOINT, self._parts, has_trained=self.step > self._first_step)

    def _refuse_sharding(self) -> None:
        for name, part in self._parts.items():
            if isinstance(part, torch.nn.Module) and any(hasattr(p, "device_mesh") for p in part.parameters()):
                raise RunError(f"the {name} is sharded: save it with torch.distributed.checkpoint, and log with RunLog")

    def _start_or_resume(self, path: Path, resume: bool) -> None:
        if resume:
            self.step = checkpoint.load(path, restore_random=False, **self._parts, ranks=self._random)
        elif os.path.exists(os.path.expanduser(path)):
            raise RunError(f"{path} holds an earlier run: resume it (--resume), or choose another folder")

    def _note_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # A forked worker outlives Ctrl-C, to serve the last step, but not SIGTERM.
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        if self._ranks.own == 0:  # print could find its stream locked by the code that was interrupted.
            os.write(2, b"\nSaving at the end of this step. Another Ctrl-C stops without saving.\n")

    def _save_if_due(self) -> None:
        self._is_save_waiting = False
        self._save_or_stop(is_due=time.monotonic() - self._saved_at >= self._save_seconds)

    def _save_or_stop(self, is_due: bool) -> None:
        if not self._folder:
            return
        stop_signal, must_save = self._ranks.largest([self._signal, is_due])
        path = self._folder / _CHECKPOINT
        if (stop_signal or must_save) and self.step != self._saved_step:
            self._random.gather()
            if self._ranks.own == 0:
                checkpoint.save(path, step=self.step, **self._parts, ranks=self._random)
            self._ranks.largest([0])  # torchrun kills the others once one has left.
            self._saved_step, self._saved_at = self.step, time.monotonic()
        if stop_signal:
            if self._ranks.own == 0 and self.step > 0:
                print(f"Step {self.step} is saved in {path}.", file=sys.stderr)
            raise KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)
