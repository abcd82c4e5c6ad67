"""The build cache: one folder per library, which appears whole or not at all."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from fastops.toolchain.errors import BuildError

LIBRARY = "library.so"
LOG = "build.log"


def cache_root() -> Path:
    """FASTOPS_CACHE, or else fastops/ in the user's cache folder."""
    if chosen := os.environ.get("FASTOPS_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fastops"


def get_or_make(entry: Path, make: Callable[[Path, Path], Path], name: str = LIBRARY) -> Path:
    """Returns the entry's library, first calling `make(scratch folder, log)` for it if there is none.

    A hit writes nothing, so a cache may be read-only. The lock belongs to the operating system, which
    releases it when its holder dies, and it orders threads as well as processes.
    """
    library = entry / name
    if library.is_file():
        return library
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with open(entry / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.is_file():
                _make_and_publish(entry, make, name)
    except OSError as error:
        raise BuildError(
            f"cannot write to the build cache {entry.parent}: {error.strerror}. Set FASTOPS_CACHE to a writable folder."
        ) from error
    return library


def _make_and_publish(entry: Path, make: Callable[[Path, Path], Path], name: str) -> None:
    for abandoned in entry.glob("scratch-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # The compilers of a killed build may still be writing, so neither its folder nor its log is reused.
    (entry / LOG).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=entry, ignore_cleanup_errors=True) as scratch:
        os.replace(make(Path(scratch), entry / LOG), entry / name)
