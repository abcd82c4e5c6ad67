"""Image data sets, and batches that keep a GPU busy."""

from fastops.data.batches import ImageBatches
from fastops.data.cifar import read_cifar10
from fastops.data.files import DataError
from fastops.data.mnist import read_mnist
from fastops.data.prefetch import Prefetcher

__all__ = ["DataError", "ImageBatches", "Prefetcher", "read_cifar10", "read_mnist"]
