"""The build cache: one folder per library, which appears whole or not at all."""

import contextlib
import errno
import fcntl
import os
import shutil
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from fastops.toolchain.errors import BuildError

LIBRARY = "library.so"
LOG = "build.log"

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_LONGEST_BUILD_SECONDS = 24 * 3600
# A 64-bit ELF file's magic, where its two tables are and how large, and which section holds the sections' names.
_ELF_HEADER = struct.Struct("<5s27xQQ6x5H")
_ELF_SECTION = struct.Struct("<4xI")  # its type
_ELF_STRINGS = 3


def cache_root() -> Path:
    """FASTOPS_CACHE, or else fastops/ in the user's cache folder."""
    if chosen := os.environ.get("FASTOPS_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")).absolute() / "fastops"


def is_whole(library: Path) -> bool:
    """Whether a shared object or a cubin is there to its end, which a crash or a broken copy may have cut or zeroed.

    Their loaders trust the header, and the process dies when they read past the end.
    """
    try:
        with library.open("rb") as file:
            magic, segments_at, sections_at, segment_size, segments, section_size, sections, names = _ELF_HEADER.unpack(
                file.read(_ELF_HEADER.size)
            )
            end = max(segments_at + segments * segment_size, sections_at + sections * section_size)
            if magic != b"\x7fELF\x02" or end > file.seek(0, os.SEEK_END):
                return False
            file.seek(sections_at + names * section_size)  # The table of sections comes after all code and data.
            return _ELF_SECTION.unpack(file.read(_ELF_SECTION.size))[0] == _ELF_STRINGS
    except (OSError, OverflowError, ValueError, struct.error):
        return False


class Draft(NamedTuple):
    """The right to make an entry's library."""

    scratch: Path
    log: Path
    library: Path

    def publish(self, finished: Path) -> None:
        with finished.open("rb") as file, contextlib.suppress(OSError):
            os.fsync(file.fileno())  # Or a power cut could leave the name without the bytes.
        # Over a network, replacing a library would take it from under the machine that has loaded it.
        if not _has_appeared(self.library):
            os.replace(finished, self.library)


@contextlib.contextmanager
def claim(entry: Path, name: str = LIBRARY) -> Iterator[Draft | None]:
    """Waits for whoever is making the entry's library, and gives None if it is then whole.

    A hit writes nothing, so a cache may be read-only. The lock belongs to the operating system, which
    releases it when its holder dies, and it orders threads as well as processes. It only spares work: on a network
    file system whose locks are missing, or hold within one machine, several builds may run, and the first one counts.
    """
    library = entry / name
    try:
        if not is_whole(library):
            if library.exists():
                _say(f"{library} is damaged or unreadable, and has to be built again")
            entry.mkdir(parents=True, exist_ok=True)
            with open(entry / "lock", "w") as lock:
                is_locked = _acquire(lock, entry)
                if not _has_appeared(library):
                    with _fresh_scratch(entry, is_locked) as scratch:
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


def _acquire(lock: IO[str], entry: Path) -> bool:
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say(f"waiting for another process or thread, which is building {entry} ...")
            fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        _say(f"the file system has no locks, so each process builds {entry} itself; FASTOPS_CACHE names another folder")
        return False
    return True


def _say(news: str) -> None:
    print(f"fastops: {news}", file=sys.stderr, flush=True)


def _has_appeared(library: Path) -> bool:
    """Lists the folder, since NFS may remember for a minute that a name was not there."""
    return library.name in os.listdir(library.parent) and is_whole(library)


def _fresh_scratch(entry: Path, is_locked: bool) -> "tempfile.TemporaryDirectory[str]":
    # The compilers of a killed build may still be writing, so neither its folder nor its log is reused.
    # The lock shows that a folder is abandoned only if this machine made it.
    prefix = f"scratch-{socket.gethostname()}-"
    for folder in entry.glob("scratch-*"):
        with contextlib.suppress(FileNotFoundError):
            is_old = time.time() - folder.stat().st_mtime > _LONGEST_BUILD_SECONDS
            if is_old or (is_locked and folder.name.rpartition("-")[0] + "-" == prefix):
                shutil.rmtree(folder, ignore_errors=True)
    (entry / LOG).unlink(missing_ok=True)
    return tempfile.TemporaryDirectory(prefix=prefix, dir=entry, ignore_cleanup_errors=True)
