"""The run log's file: JSON Lines, appended by one process. docs/monitoring.md describes the records."""

import fcntl
import json
import math
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

FILE_NAME, FORMAT, VERSION = "log.jsonl", "fastops-run-log", 1

Record = dict[str, Any]


class RunError(Exception):
    """A run's folder cannot be used. The message names it and the cause."""


def json_number(value: float) -> float | str:
    """JSON has no NaN, and a diverged loss is what a log is for."""
    return value if math.isfinite(value) else json.dumps(value)


class LogFile:
    def __init__(self, folder: Path) -> None:
        folder = Path(os.path.expanduser(folder))
        self.path = folder / FILE_NAME
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise RunError(f"cannot write a run log in {folder}: {cause}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise RunError(
                f"another run is writing {self.path}: give each run, and each rank, its own folder"
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        size = self._file.seek(0, os.SEEK_END)
        # A killed run may have left half a line, which must not swallow the next one.
        self._unwritten = b"\n" if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n" else b""
        self._has_warned = False

    def append(self, records: Iterable[Record]) -> None:
        """A full disk must not stop the training, so what does not fit waits for the next call."""
        self._unwritten += "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._file.fileno(), self._unwritten) :]
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"fastops: cannot write {self.path}: {error.strerror}; will keep trying", stacklevel=1)

    def close(self) -> None:
        with suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_UN)  # A forked DataLoader worker would hold the lock on.
        self._file.close()
