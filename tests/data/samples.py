"""Small data sets in the official formats, whose brightest stripe gives the label away."""

import gzip
import io
import struct
import tarfile

import torch

from fastops.data import cifar


def striped(count, channels, side):
    labels = torch.arange(count) % 10
    images = torch.randint(100, (count, channels, side, side), dtype=torch.uint8)
    images[torch.arange(count), :, 4 + 2 * labels] += 150
    return images, labels


def idx_bytes(array):
    return struct.pack(f">4B{array.dim()}I", 0, 0, 8, array.dim(), *array.shape) + array.byte().numpy().tobytes()


def mnist_files(images, labels):
    """The same data as both splits, by file name."""
    kinds = {"images-idx3": images[:, 0], "labels-idx1": labels}
    return {f"{split}-{kind}-ubyte": idx_bytes(array) for split in ("train", "t10k") for kind, array in kinds.items()}


def cifar_files(images, labels):
    """The training split in five parts, and again as the test split."""
    records = torch.cat([labels.byte()[:, None], images.flatten(1)], 1)
    names = [*cifar.BATCHES["train"], *cifar.BATCHES["test"]]
    return {name: part.numpy().tobytes() for name, part in zip(names, [*records.chunk(5), records], strict=True)}


def archive_of(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return gzip.compress(buffer.getvalue(), compresslevel=1)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
