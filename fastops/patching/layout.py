"""Lets a run of layers on contiguous (NCHW) images work channels-last, which the kernels would otherwise copy into and
out of at every layer. Whatever could see the difference, such as a hook or a `view`, gets contiguous images again.
"""

from typing import Any

import torch
from torch import Tensor

from fastops import nn
from fastops.nn.fusable import Kind, is_bare, is_plain
from fastops.ops.core.copy import cast_op
from fastops.ops.core.layout import suggests_channels_last
from fastops.patching.layers import kind_of

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
# They compute the same in either layout, and keep the one that they are given.
_INDIFFERENT: set[Kind] = {
    *_CONVOLUTIONS,
    *(nn.BatchNorm2d, nn.BatchNorm3d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout, torch.nn.Identity),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Tanh, nn.Hardswish),
}


def is_indifferent(module: Any) -> bool:
    """Not a convolution with a channels-last weight, whose stock result is channels-last."""
    kind = kind_of(module)
    is_patched = kind is not type(module) or kind is torch.nn.Identity
    if not (is_patched and kind in _INDIFFERENT and is_bare(module, kind)) or module.__dict__.get("return_indices"):
        return False
    return kind not in _CONVOLUTIONS or not suggests_channels_last(module.weight)


def is_contiguous_batch(x: Any, convolution: Any) -> bool:
    if not (is_plain(x) and x.is_contiguous() and kind_of(convolution) in _CONVOLUTIONS):
        return False
    return x.dim() == convolution.weight.dim() and not suggests_channels_last(x)


# Both always copy. A single channel or pixel counts as contiguous either way, but its strides decide the next layer's.
def to_channels_last(x: Tensor) -> Tensor:
    return cast_op(x.movedim(1, -1), x.dtype, True).movedim(-1, 1)


def to_contiguous(x: Tensor) -> Tensor:
    return cast_op(x, x.dtype, True)
