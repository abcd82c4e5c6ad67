"""The checkpoint's file: a manifest and arrays in an .npz, written atomically and checked as it is read."""

import fcntl
import functools
import glob
import json
import math
import os
import shutil
import stat
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from fastops.checkpoint import tree

FORMAT, VERSION = "fastops-checkpoint", 1
_MANIFEST = "manifest"

# What zipfile, NumPy and the decoder raise on bytes that they did not write.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, tokenize.TokenError, SyntaxError),
    *(ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError),
)


class CheckpointError(Exception):
    """A checkpoint cannot be saved or loaded. The message names the file and the cause."""


def _remove_abandoned(path: Path) -> None:
    """What killed saves left. A live one holds a lock from before its first byte."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError), partial.open("r+b") as file:
            if partial.stat().st_size > 0:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _pass_on_access(old: Path, new: Path) -> None:
    """The owner, group, mode and ACL, as far as we may. What the old group could do is not given to another."""
    before = old.stat()
    for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    shutil.copystat(old, new)
    os.utime(new)
    if new.stat().st_gid != before.st_gid:
        new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once all of it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    mode = 0o600 if path.exists() else 0o666  # Whoever opens it while it is written could read it all.
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            with suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            with suppress(OSError):  # There is no earlier file, or the file system has no modes.
                _pass_on_access(path, partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):  # Nor can they all sync a folder.
        os.fsync(folder)
    os.close(folder)


def write(path: Path, manifest: dict[str, Any], arrays: Mapping[str, Tensor | np.ndarray]) -> None:
    """One tensor at a time passes through the host's memory."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **manifest})
    try:
        with _replacing(path.resolve()) as file, zipfile.ZipFile(file, "w") as archive:
            for name, value in {_MANIFEST: np.frombuffer(text.encode(), np.uint8), **arrays}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, tree.as_array(value), allow_pickle=False)
    except OSError as error:
        raise CheckpointError(f"cannot save {path}: {error.strerror or error}") from None


def _check_header(name: str, entry: IO[bytes], size: int) -> None:
    """NumPy allocates whatever a header claims."""
    is_short = np.lib.format.read_magic(entry) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0)(entry)
    if not 0 <= math.prod(shape) * dtype.itemsize <= size:
        raise ValueError(f"{name} has {size:,} bytes, and its header claims {dtype} {list(shape)}")


class Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._array_named = functools.cache(self._read_array)  # Tied weights share one.
        names = archive.namelist()
        if any(name.endswith("/data.pkl") for name in names):
            raise CheckpointError("it was written by torch.save; open it with torch.load")
        self.manifest = json.loads(self._read_array(_MANIFEST).tobytes()) if f"{_MANIFEST}.npy" in names else {}
        if self.manifest.get("format") != FORMAT:
            raise CheckpointError("it is an archive, but has no fastops manifest")
        if self.manifest["version"] > VERSION:
            raise CheckpointError(
                f"its format is version {self.manifest['version']}, and this fastops reads up to {VERSION}: upgrade it"
            )

    def decode(self, node: Any) -> Any:
        return tree.decode(node, self._array_named)

    def _read_array(self, name: str) -> np.ndarray:
        with self._archive.open(f"{name}.npy") as entry:
            _check_header(name, entry, self._archive.getinfo(f"{name}.npy").file_size)
        with self._archive.open(f"{name}.npy") as entry:  # After a seek, zipfile may not compare the checksum.
            array = np.lib.format.read_array(entry, allow_pickle=False)
            if entry.read():  # The checksum is compared at the entry's end.
                raise ValueError(f"{name} is longer than its header says")
        return array


def _why_not_an_archive(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(2)
    return {b"": "it is empty", b"PK": "it is truncated, or its end is damaged"}.get(start, "it is not an .npz file")


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    """Puts the file's name, and plain words, on whatever goes wrong."""
    try:
        if not zipfile.is_zipfile(path):
            raise CheckpointError(_why_not_an_archive(path))
        with zipfile.ZipFile(path) as archive:
            yield Reader(archive)
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"cannot load {path}: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError as error:
        raise CheckpointError(f"cannot load {path}: it does not fit in memory ({error})") from error
    except _DAMAGE as error:
        raise CheckpointError(f"cannot load {path}: it is damaged ({error})") from error
