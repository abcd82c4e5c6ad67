"""MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges, in the IDX format."""

import math
import os
import struct
from pathlib import Path

import torch
from torch import Tensor

from fastops.data.files import DataError, check_labels, describe, fetch, find, not_found, read_bytes
from fastops.ops.core.checks import check_choice

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_UNSIGNED_BYTES = b"\0\0\x08"


def _locate(folder: Path, name: str, mirror: str | None) -> Path:
    """Looks where torchvision puts the files too, and under the names that unpacking tools give them."""
    names = [stem + suffix for stem in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    if path := find([folder / inner for inner in ("", "mnist", "raw", "MNIST/raw", name)], names):
        return path
    if mirror is None:
        raise not_found(folder, f"{name} or {name}.gz")
    return fetch(mirror, folder / f"{name}.gz", SHA256[name])


def _read_idx(path: Path, rank: int) -> Tensor:
    data, header = read_bytes(path), 4 + 4 * rank
    if not data.startswith(_UNSIGNED_BYTES):
        raise DataError(f"{path}: not an IDX file of bytes: {describe(data)}")
    if len(data) > 3 and data[3] != rank:
        raise DataError(
            f"{path}: an array of rank {data[3]}; expected {'images' if rank == 3 else 'labels'}, of rank {rank}"
        )
    if len(data) < header:
        raise DataError(f"{path}: truncated: it ends within its header")
    shape = struct.unpack(f">{rank}I", data[4:header])
    expected = header + math.prod(shape)
    if len(data) != expected:
        cause = "truncated" if len(data) < expected else "too long"
        raise DataError(f"{path}: {cause}: it has {len(data):,} bytes, and an array of {shape} takes {expected:,}")
    if 0 in shape:
        raise DataError(f"{path}: an empty array, of {shape}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header).view(shape)


def read_mnist(
    folder: str | os.PathLike[str], split: str = "train", *, download: bool = False, mirror: str = MIRROR
) -> tuple[Tensor, Tensor]:
    """The uint8 images, [N, 1, 28, 28], and the int64 labels of the split "train" or "test".

    The files may be gzipped or not. With `download`, missing ones are fetched from `mirror`.
    """
    check_choice("data.read_mnist", "split", split, ("train", "test"))
    prefix = "train" if split == "train" else "t10k"
    images_path, labels_path = (
        _locate(Path(os.path.expanduser(folder)), f"{prefix}-{kind}-ubyte", mirror if download else None)
        for kind in ("images-idx3", "labels-idx1")
    )
    images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
    if len(images) != len(labels):
        raise DataError(f"{labels_path}: {len(labels):,} labels, but {images_path.name} has {len(images):,} images")
    check_labels(labels_path, labels)
    return images.unsqueeze(1), labels.long()
