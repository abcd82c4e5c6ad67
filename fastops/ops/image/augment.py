"""The op under fastops.data.ImageBatches: gathers, flips, shifts and normalises byte images."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.channel_order import empty_in_order
from fastops.ops.core.cost import Cost
from fastops.ops.core.random import philox
from fastops.ops.core.registry import kernel


@kernel(
    "augment",
    "(Tensor images, Tensor labels, Tensor indices, Tensor mean, Tensor deviation, Tensor seed, int shift, bool flips,"
    " ScalarType dtype) -> (Tensor batch_images, Tensor batch_labels)",
)
def augmented_batch(
    images: Tensor,
    labels: Tensor,
    indices: Tensor,
    mean: Tensor,
    deviation: Tensor,
    seed: Tensor,
    shift: int,
    flips: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    height, width = images.shape[2:]
    draws = philox(seed, indices.long())
    rows, cols = (
        torch.arange(side, device=images.device) + (draws[:, axis, None] * (2 * shift + 1) >> 32) - shift
        for axis, side in enumerate((height, width))
    )
    if flips:
        cols = torch.where(draws[:, 2, None] & 1 == 1, width - 1 - cols, cols)
    rows, cols = rows[:, :, None], cols[:, None, :]
    nearest_rows, nearest_cols = rows.clamp(0, height - 1), cols.clamp(0, width - 1)
    is_inside = (rows == nearest_rows) & (cols == nearest_cols)
    pixels = images.permute(0, 2, 3, 1)[indices[:, None, None], nearest_rows, nearest_cols] * is_inside[..., None]
    return ((pixels.to(mean.dtype) / 255 - mean) / deviation).permute(0, 3, 1, 2), labels[indices]


@augmented_batch.outputs
def _(images: Tensor, labels: Tensor, indices: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    shape = (indices.shape[0], *images.shape[1:])
    return empty_in_order(images, shape, True, options[-1]), labels.new_empty(shape[0], dtype=torch.int64)


augmented_batch.cost = Cost(argument_bytes=lambda images, labels, indices, *_: len(indices) * images.shape[1:].numel())
