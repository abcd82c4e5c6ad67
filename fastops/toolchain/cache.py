"""The build cache: one folder per library, which appears whole or not at all."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fastops.toolchain.errors import BuildError

LIBRARY = "library.so"
LOG = "build.log"


def cache_root() -> Path:
    """FASTOPS_CACHE, or else fastops/ in the user's cache folder."""
    if chosen := os.environ.get("FASTOPS_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fastops"


class Draft(NamedTuple):
    """The sole right to make an entry's library."""

    scratch: Path
    log: Path
    library: Path

    def publish(self, finished: Path) -> None:
        os.replace(finished, self.library)


@contextlib.contextmanager
def claim(entry: Path, name: str = LIBRARY) -> Iterator[Draft | None]:
    """Waits for whoever is making the entry's library, and gives None if it then exists.

    A hit writes nothing, so a cache may be read-only. The lock belongs to the operating system, which
    releases it when its holder dies, and it orders threads as well as processes.
    """
    library = entry / name
    try:
        if not library.is_file():
            entry.mkdir(parents=True, exist_ok=True)
            with open(entry / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not library.is_file():
                    with _fresh_scratch(entry) as scratch:
                        yield Draft(Path(scratch), entry / LOG, library)
                    return
    except OSError as error:
        raise BuildError(
            f"cannot write to the build cache {entry.parent}: {error.strerror}. Set FASTOPS_CACHE to a writable folder."
        ) from error
    yield None


def get_or_make(entry: Path, make: Callable[[Path, Path], Path], name: str = LIBRARY) -> Path:
    """Returns the entry's library, first calling `make(scratch folder, log)` for it if there is none."""
    with claim(entry, name) as draft:
        if draft:
            draft.publish(make(draft.scratch, draft.log))
    return entry / name


def _fresh_scratch(entry: Path) -> "tempfile.TemporaryDirectory[str]":
    # The compilers of a killed build may still be writing, so neither its folder nor its log is reused.
    for abandoned in entry.glob("scratch-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    (entry / LOG).unlink(missing_ok=True)
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=entry, ignore_cleanup_errors=True)
