"""Batches from a data set that stays on the GPU."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastops.ops.core.checks import check_float_dtype, check_indices, check_shape, complaint, shape_error
from fastops.ops.core.dtypes import accumulator
from fastops.ops.core.random import draw_seed
from fastops.ops.image.augment import augmented_batch

_NAME = "data.ImageBatches"
_SIZE_LIMIT = 2**30  # The kernel counts within an image in 32 bits.


def _check_data(images: Tensor, labels: Tensor) -> None:
    if not isinstance(images, Tensor) or images.dtype != torch.uint8:
        got = images.dtype if isinstance(images, Tensor) else f"of type {type(images).__name__}"
        raise TypeError(complaint(_NAME, "images", got, "a uint8 tensor"))
    if images.dim() != 4 or not 0 < images.shape[1:].numel() < _SIZE_LIMIT:
        raise shape_error(_NAME, "images", images, "[samples, channels, height, width], with 1 to 2^30 bytes a sample")
    check_indices(_NAME, "labels", labels, getattr(labels, "device", images.device))
    check_shape(_NAME, "labels", labels, images.shape[:1])


def _per_channel(name: str, value: float | Sequence[float], channels: int, must_be_positive: bool) -> Tensor:
    values = torch.as_tensor(value, dtype=torch.float64).flatten()
    if len(values) not in (1, channels) or not values.isfinite().all() or (must_be_positive and values.min() <= 0):
        kind = "positive" if must_be_positive else "finite"
        raise ValueError(complaint(_NAME, name, value, f"a {kind} number, or one for each of the {channels} channels"))
    return values.expand(channels).contiguous()


class ImageBatches:
    """An iterable over one epoch of `(images, labels)`. One kernel makes each batch, and no data crosses to the host.

    A batch is `(images / 255 - mean) / std`, channels-last. `crop_padding` pads each side with that many black pixels
    and crops a random window of the original size. `flip` mirrors a random half of the images, left to right.
    """

    def __init__(
        self,
        images: Tensor,
        labels: Tensor,
        batch_size: int,
        *,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        crop_padding: int = 0,
        flip: bool = False,
        shuffle: bool = False,
        drop_last: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        _check_data(images, labels)
        check_float_dtype(_NAME, "dtype", dtype)
        for name, value, least in (("batch_size", batch_size, 1), ("crop_padding", crop_padding, 0)):
            if not hasattr(value, "__index__") or not least <= value < _SIZE_LIMIT:
                raise ValueError(complaint(_NAME, name, repr(value), f"an integer from {least} up, below 2^30"))
        device = images.device if device is None else device
        self.mean, self.std = (
            _per_channel(name, value, images.shape[1], name == "std").to(device, accumulator(dtype))
            for name, value in (("mean", mean), ("std", std))
        )
        self.images, self.labels = images.to(self.mean.device), labels.to(self.mean.device).contiguous()
        self.batch_size, self.crop_padding, self.flip = int(batch_size), int(crop_padding), flip
        self.shuffle, self.drop_last, self.dtype = shuffle, drop_last, dtype

    def __len__(self) -> int:
        return (len(self.images) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.images.device
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.images), device=device)  # type: ignore[operator]
        # An evaluation pass leaves torch's generator alone.
        seed = draw_seed(device) if self.crop_padding or self.flip else order.new_zeros(1)
        options = (self.mean, self.std, seed, self.crop_padding, self.flip, self.dtype)
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            yield augmented_batch(self.images, self.labels, order[start : start + self.batch_size], *options)
