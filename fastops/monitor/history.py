"""Follows a run log as it grows."""

import dataclasses
import itertools
import json
import os
import time
from collections import defaultdict, deque
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from fastops.monitor.breakdown import Row
from fastops.monitor.log_file import FILE_NAME, FORMAT, VERSION, Record
from fastops.monitor.series import Series

_HEAD_BYTES, _BATCH_BYTES = 256, 1 << 18
_RECENT_RECORDS = 20
_OUTCOMES = ("finished", "interrupted", "failed")
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, msgspec.DecodeError)


class _Points(msgspec.Struct, gc=False):
    """Nearly every line is one of these, so they are decoded by msgspec and stored in batches."""

    kind: Literal["values", "gauges"]
    time: float
    step: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    values: dict[str, float]
    occasional: bool = False


_decode_points = msgspec.json.Decoder(_Points, strict=False).decode  # Not strict: "NaN" is a float.


def _extend(series_by_name: dict[str, Series], records: list[_Points]) -> None:
    """Turns rows into columns, with no Python code run for each value."""
    rows, chain = [record.values for record in records], itertools.chain.from_iterable
    column_of: dict[str, int] = defaultdict(itertools.count().__next__)
    columns = np.fromiter(map(column_of.__getitem__, chain(rows)), np.int32)
    values = np.fromiter(chain(map(dict.values, rows)), float, len(columns))
    steps = np.array([record.step for record in records], float).repeat(np.fromiter(map(len, rows), int))
    members = np.split(columns.argsort(kind="stable"), np.bincount(columns).cumsum())
    for name, column in column_of.items():
        series_by_name[name].extend(steps[members[column]], values[members[column]])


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
    """What one folder's log has said so far."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._forget()

    def _forget(self) -> None:
        self.name, self.unit = Path(os.path.realpath(self.folder)).name, "samples"
        self.gpu: str | None = None
        self.gauge_problem: str | None = None
        self.values: dict[str, Series] = defaultdict(Series)
        self.gauges: dict[str, Series] = defaultdict(Series)
        self.profile: SavedProfile | None = None
        self.step: int | None = None
        self.has_started, self.outcome, self.error = False, "", ""
        self.started_at = self.written_at = 0.0  # by the run's clock
        self.logged_at: deque[float] = deque(maxlen=_RECENT_RECORDS)
        self.grew_at = 0.0  # by the reader's clock
        self.unreadable_lines, self.problem = 0, ""
        self._head, self._offset, self._has_restarted, self._is_too_new = b"", 0, False, False

    def poll(self) -> None:
        try:
            self._read_new_lines()
        except FileNotFoundError:
            self._forget()
        except OSError as error:
            self._forget()
            self.problem = f"{FILE_NAME} cannot be read: {error.strerror}"

    def _read_new_lines(self) -> None:
        with (self.folder / FILE_NAME).open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if not head.startswith(self._head) or file.seek(0, 2) < self._offset or not self._offset:
                self._forget()  # It is another file.
            self._head, start = head, file.seek(self._offset)
            while not self._is_too_new and (lines := file.readlines(_BATCH_BYTES)):
                if not self._take_lines(lines):
                    break
        if 0 < start < self._offset:
            self.grew_at = time.time()
        is_foreign = self.unreadable_lines > 0 and not self.has_started
        if not self._is_too_new:
            self.problem = f"{FILE_NAME} is not a fastops run log in UTF-8: it has no start record" * is_foreign

    def _take_lines(self, lines: list[bytes]) -> bool:
        """False if the last line is incomplete. The rest of it may be on its way."""
        batch: list[_Points] = []
        self._offset += sum(map(len, lines))
        for line in lines:
            if self.has_started and not self._has_restarted:
                try:
                    batch.append(_decode_points(line))
                    continue
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    self._add_points(batch)
                    batch = []
            try:  # json also takes a byte order mark, and names that are not valid Unicode.
                if not (line.isspace() or self._is_too_new):
                    self._take(json.loads(line))
            except _DAMAGE:
                if not line.endswith(b"\n"):
                    self._offset -= len(line)
                    return False
                self.unreadable_lines += 1
        self._add_points(batch)
        return True

    def _take(self, record: Record) -> None:
        kind, written_at = record["kind"], float(record["time"])
        if kind == "start":
            self._start(record)
        elif not self.has_started:
            raise ValueError(record)
        elif kind in ("values", "gauges"):
            points = msgspec.convert(record, _Points, strict=False)
            if self._has_restarted and kind == "values":
                self._replace_earlier_attempt(points)
            self._add_points([points])
        elif kind == "profile":
            if not (milliseconds := float(record["milliseconds"])) > 0:
                raise ValueError(record)
            self.profile = SavedProfile(int(record["step"]), milliseconds, [_row(row) for row in record["rows"]])
        elif kind == "end":
            self.outcome = record["outcome"] if record.get("outcome") in _OUTCOMES else "ended"
            self.error = str(record.get("error") or "")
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
        self._has_restarted, self.has_started = self.has_started, True
        self.started_at, self.outcome, self.error = float(record["time"]), "", ""
        self.logged_at.clear()

    def _add_points(self, records: list[_Points]) -> None:
        if not records:
            return
        logged = [record for record in records if record.kind == "values"]
        _extend(self.values, logged)
        _extend(self.gauges, [record for record in records if record.kind == "gauges"])
        if logged:
            steps = [record.step for record in logged]
            self.step = max(steps if self.step is None else [self.step, *steps])
        self.logged_at.extend(record.time for record in logged[-_RECENT_RECORDS:])
        self.written_at = max(self.written_at, records[-1].time)

    def _replace_earlier_attempt(self, points: _Points) -> None:
        """A run that resumes from a checkpoint takes the later steps again. One that only records does not."""
        step = points.step
        if points.occasional:
            for name in points.values:
                self.values[name].drop(step, step)
            return
        self._has_restarted, self.step = False, step
        for name, series in [*self.values.items(), *self.gauges.items()]:
            series.drop(step if name in points.values else step + 1)
        if self.profile and self.profile.step >= step:
            self.profile = None
