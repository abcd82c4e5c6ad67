"""Follows a run log as it grows."""

import dataclasses
import json
from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastops.monitor.breakdown import Row
from fastops.monitor.log_file import FILE_NAME, FORMAT, VERSION, Record

_HEAD_BYTES = 256


class Series:
    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")

    def drop_from(self, step: float) -> None:
        while self.steps and self.steps[-1] >= step:
            del self.steps[-1], self.values[-1]

    def thinned(self, most: int, window: tuple[float, float] | None = None) -> dict[str, np.ndarray]:
        """At most `most` points: the mean of each run of neighbours, and its extremes, so that no spike is lost."""
        steps, values = np.array(self.steps), np.array(self.values)
        if window:
            first, last = np.searchsorted(steps, window)
            shown = slice(max(first - 1, 0), last + 1)  # The line goes on to the edges.
            steps, values = steps[shown], values[shown]
        values[np.isinf(values)] = np.nan
        starts = np.arange(0, len(steps), max(-(-len(steps) // most), 1))
        counts = np.diff(starts, append=len(steps))
        return {
            "step": np.add.reduceat(steps, starts) / counts,
            "mean": np.add.reduceat(values, starts) / counts,
            "low": np.fmin.reduceat(values, starts),
            "high": np.fmax.reduceat(values, starts),
        }


class SavedProfile(NamedTuple):
    step: int
    milliseconds: float
    rows: list[Row]


def _row(fields: Record) -> Row:
    row = Row(**{field.name: fields[field.name] for field in dataclasses.fields(Row)})
    numbers = (row.calls, row.milliseconds, row.flops or 0, row.bytes or 0, row.of_ceiling or 0)
    if not isinstance(row.name, str) or not all(number >= 0 for number in numbers):
        raise ValueError(fields)
    return row


class History:
    """What one folder's log has said so far. `revision` changes whenever that does."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.revision = folder, 0
        self._forget()

    def _forget(self) -> None:
        self.name, self.unit = self.folder.resolve().name, "samples"
        self.gpu: str | None = None
        self.gauge_problem: str | None = None
        self.values: dict[str, Series] = defaultdict(Series)
        self.gauges: dict[str, Series] = defaultdict(Series)
        self.profile: SavedProfile | None = None
        self.step: int | None = None
        self.written_at, self.has_started, self.has_ended = 0.0, False, False
        self.unreadable_lines, self.problem = 0, ""
        self._head, self._offset, self._has_restarted, self._is_too_new = b"", 0, False, False

    def poll(self) -> None:
        before = self._offset, self._head, self.problem
        try:
            self._read_new_lines()
        except FileNotFoundError:
            self._forget()
        except OSError as error:
            self._forget()
            self.problem = f"{FILE_NAME} cannot be read: {error.strerror}"
        self.revision += before != (self._offset, self._head, self.problem)

    def _read_new_lines(self) -> None:
        with (self.folder / FILE_NAME).open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if not head.startswith(self._head) or file.seek(0, 2) < self._offset or not self._offset:
                self._forget()  # It is another file.
            self._head = head
            file.seek(self._offset)
            for line in file:
                if self._is_too_new:
                    return
                try:
                    if not line.isspace():
                        self._take(json.loads(line))
                except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                    if not line.endswith(b"\n"):  # The rest of it may be on its way.
                        break
                    self.unreadable_lines += 1
                self._offset += len(line)
        is_foreign = self.unreadable_lines > 0 and not self.has_started
        if not self._is_too_new:
            self.problem = f"{FILE_NAME} is not a fastops run log in UTF-8: it has no start record" * is_foreign

    def _take(self, record: Record) -> None:
        kind, written_at = record["kind"], float(record["time"])
        if kind == "start":
            self._start(record)
        elif not self.has_started:
            raise ValueError(record)
        elif kind in ("values", "gauges"):
            self._add_points(record, self.values if kind == "values" else self.gauges)
        elif kind == "profile":
            if not (milliseconds := float(record["milliseconds"])) > 0:
                raise ValueError(record)
            self.profile = SavedProfile(int(record["step"]), milliseconds, [_row(row) for row in record["rows"]])
        elif kind == "end":
            self.has_ended = True
        self.written_at = max(self.written_at, written_at)  # Other kinds are a later release's additions.

    def _start(self, record: Record) -> None:
        if record["format"] != FORMAT:
            raise ValueError(record)
        if record["version"] > VERSION:
            self._is_too_new = True
            self.problem = f"its format is version {record['version']}, and this fastops reads up to {VERSION}"
            return
        self.name, self.unit = str(record["name"]), str(record["unit"])
        self.gpu, self.gauge_problem = (record[key] and str(record[key]) for key in ("gpu", "gauge_problem"))
        self.has_started, self.has_ended, self._has_restarted = True, False, True

    def _add_points(self, record: Record, series_by_name: dict[str, Series]) -> None:
        step, points = int(record["step"]), [(name, float(value)) for name, value in record["values"].items()]
        if self._has_restarted:
            self._rewind(step, [name for name, _ in points])
        for name, value in points:
            series = series_by_name[name]
            series.steps.append(step)
            series.values.append(value)
        if series_by_name is self.values:
            self.step = step

    def _rewind(self, step: int, names: list[str]) -> None:
        """A run that resumes from a checkpoint takes the later steps again."""
        self._has_restarted = False
        for name, series in [*self.values.items(), *self.gauges.items()]:
            series.drop_from(step if name in names else step + 1)
        if self.profile and self.profile.step >= step:
            self.profile = None
