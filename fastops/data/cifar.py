"""CIFAR-10, by Alex Krizhevsky, in its binary version: each record is a label, then the red, green and blue planes."""

import os
import re
import tarfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fastops.data.files import CLASSES, DataError, check_labels, describe, fetch, find, not_found, read_bytes, unpacked
from fastops.ops.core.checks import check_choice

MIRROR = "https://www.cs.toronto.edu/~kriz"
ARCHIVE, SHA256 = "cifar-10-binary.tar.gz", "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
BATCHES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}
RECORD_BYTES, RECORDS_PER_BATCH = 1 + 3 * 32 * 32, 10_000


def _records(source: Path | str, data: bytes) -> Tensor:
    if not data or data[0] >= CLASSES:
        raise DataError(f"{source}: not a batch of CIFAR-10's binary version: {describe(data)}")
    count, rest = divmod(len(data), RECORD_BYTES)
    if rest:
        cause = f"its {len(data):,} bytes end within record {count}, at {RECORD_BYTES:,} bytes each"
        raise DataError(f"{source}: truncated or of another format: {cause}")
    if count != RECORDS_PER_BATCH:
        warnings.warn(f"{source}: {count:,} records, where an official batch has {RECORDS_PER_BATCH:,}", stacklevel=1)
    records = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(count, RECORD_BYTES)
    check_labels(source, records[:, 0])
    return records


def _read_archive(path: Path, names: Sequence[str]) -> list[Tensor]:
    """Reads the members where they are, and unpacks nothing to disk."""
    found = {}
    with unpacked(path) as stream:
        start = stream.read(64)
        stream.seek(0)
        try:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    if (name := Path(member.name).name) in names and (
                        file := member.isfile() and archive.extractfile(member)
                    ):
                        found[name] = file.read()
        except tarfile.TarError as error:
            raise DataError(f"{path}: not a whole tar archive ({error}): {describe(start)}") from None
        stream.read()  # gzip checks its CRC only at the end.
    if missing := [name for name in names if name not in found]:
        raise DataError(f"{path}: it holds no {missing[0]}; expected the binary version, {ARCHIVE}")
    return [_records(f"{path}, {name}", found[name]) for name in names]


def _read_batches(folder: Path, names: Sequence[str], mirror: str | None) -> list[Tensor]:
    if os.path.isfile(folder) and re.search(r"(\.tar|gz)\b", folder.name, re.IGNORECASE):
        return _read_archive(folder, names)
    folders = [folder / inner for inner in ("", "cifar-10-batches-bin", "cifar-10-binary/cifar-10-batches-bin")]
    paths = [find(folders, [name]) for name in names]
    if all(paths):
        return [_records(path, read_bytes(path)) for path in paths if path]
    if archive := find([folder], [ARCHIVE, "cifar-10-binary.tar", "cifar-10-binary.tgz"]):
        return _read_archive(archive, names)
    if mirror is not None:
        return _read_archive(fetch(mirror, folder / ARCHIVE, SHA256), names)
    python_names = ["test_batch", "cifar-10-python.tar.gz", "cifar-10-python.tar"]
    if pickled := find([folder, folder / "cifar-10-batches-py"], python_names):
        raise DataError(f"{pickled}: CIFAR-10's Python version; get the binary one, {ARCHIVE}, or ask for a download")
    raise not_found(folder, f"{names[paths.index(None)]} or {ARCHIVE}")


def read_cifar10(
    folder: str | os.PathLike[str], split: str = "train", *, download: bool = False, mirror: str = MIRROR
) -> tuple[Tensor, Tensor]:
    """The uint8 images, [N, 3, 32, 32], and the int64 labels of the split "train" or "test".

    `folder` holds the batches or their archive. With `download`, a missing archive is fetched from `mirror`.
    """
    check_choice("data.read_cifar10", "split", split, BATCHES)
    batches = _read_batches(Path(os.path.expanduser(folder)), BATCHES[split], mirror if download else None)
    images = torch.cat([records[:, 1:] for records in batches]).view(-1, 3, 32, 32)
    return images, torch.cat([records[:, 0] for records in batches]).long()
