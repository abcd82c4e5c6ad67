"""Copies a run log's numbers into TensorBoard event files, through torch's own writer."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastops.monitor.log_file import Record, RunError

_TAG_PREFIXES = {"values": "", "gauges": "gauges/"}


def summary_writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise RunError(f"tensorboard=True needs a package: pip install tensorboard ({error})") from None
    return SummaryWriter


class EventFiles:
    def __init__(self, folder: Path, writer_class: Any) -> None:
        self._folder, self._open = folder.absolute(), writer_class
        self._writer: Any = None
        self._has_stepped = self._has_failed = False

    def append(self, records: Iterable[Record]) -> None:
        if self._has_failed:
            return
        try:
            for record in records:
                if record["kind"] in _TAG_PREFIXES:
                    self._add_scalars(record)
            if self._writer:
                self._writer.flush()
        except Exception as error:  # Whatever goes wrong with a copy must stop neither the training nor its log.
            self._has_failed = True
            warnings.warn(f"fastops: no more TensorBoard events in {self._folder}: {error}", stacklevel=1)

    def close(self) -> None:
        if self._writer and not self._has_failed:  # A failed writer would raise again.
            self._writer.close()

    def _add_scalars(self, record: Record) -> None:
        step = record["step"]
        if record["kind"] == "values" and not record.get("occasional") and not self._has_stepped:
            # As in the log, the first step replaces what an earlier attempt wrote from there on.
            self.close()
            self._writer, self._has_stepped = self._open(str(self._folder), purge_step=step), True
        self._writer = self._writer or self._open(str(self._folder))
        for name, value in record["values"].items():
            tag = _TAG_PREFIXES[record["kind"]] + name.encode(errors="replace").decode()
            self._writer.add_scalar(tag, float(value), step, walltime=record["time"])
