"""Finding, reading and downloading the files of a data set."""

import gzip
import hashlib
import http.client
import io
import os
import sys
import urllib.request
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import Tensor

CLASSES = 10
_TIMEOUT_SECONDS = 60


class DataError(Exception):
    """A data set's file is missing, damaged or of another kind. The message names the file and the cause."""


def find(folders: Sequence[Path], names: Sequence[str]) -> Path | None:
    return next((folder / name for folder in folders for name in names if os.path.isfile(folder / name)), None)


def not_found(folder: Path, name: str) -> DataError:
    cause = f"it holds no {name}" if folder.is_dir() else "not a folder" if folder.exists() else "no such folder"
    return DataError(f"{folder}: {cause}; name the data set's folder, or ask for a download")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Puts the file's name, and plain words, on whatever goes wrong."""
    try:
        yield
    except EOFError:
        raise DataError(f"{path}: truncated: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path}: damaged gzip data ({error})") from None
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}") from None


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """Unpacks by content, since browsers unpack a download and keep its name, and servers gzip it once more."""
    with reading(path), ExitStack() as streams:
        stream: io.BufferedReader | gzip.GzipFile = streams.enter_context(path.open("rb"))
        for _ in range(2):
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = streams.enter_context(gzip.GzipFile(fileobj=stream, mode="rb"))
        yield stream


def read_bytes(path: Path) -> bytes:
    with unpacked(path) as stream:
        return stream.read()


def describe(data: bytes) -> str:
    """For a file that is not what its name says."""
    if not data:
        return "it is empty"
    if data.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "it is a web page, as a failed download leaves"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    return f"it starts with {data[:8]!r}"


def check_labels(source: Path | str, labels: Tensor) -> None:
    if (wrong := (labels >= CLASSES).nonzero()).numel():
        index = int(wrong[0])
        raise DataError(f"{source}: record {index} has the label {int(labels[index])}; expected 0 to {CLASSES - 1}")


def fetch(mirror: str, path: Path, sha256: str) -> Path:
    """Downloads the file of that name. It appears only once it is whole and has the right checksum."""
    url, digest = f"{mirror.rstrip('/')}/{path.name}", hashlib.sha256()
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")  # Several ranks may download at once.
    print(f"fastops: downloading {url} ...", file=sys.stderr, flush=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
            while chunk := response.read(1 << 20):
                digest.update(chunk)
                file.write(chunk)
            if missing := getattr(response, "length", None):
                raise DataError(f"{url}: the download was cut off {missing:,} bytes before its end")
        if digest.hexdigest() != sha256:
            raise DataError(f"{url}: the download has the SHA-256 {digest.hexdigest()}; expected {sha256}")
        return partial.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(f"{url}: cannot download it to {path.parent}: {error}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()
