"""The rule for diffusers' ResnetBlock2D, of which its U-Nets and autoencoders are mostly made."""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import is_plain, why_not_fused
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.layout import suggests_channels_last
from fastops.patching import layout
from fastops.patching.layers import STOCK_ACTIVATIONS, activation_name, activation_part
from fastops.patching.rule import Rule

_convolve = nn.Conv2d.forward


def _norm_act(norm: Any, x: Tensor, activation: str | None) -> Tensor:
    """Under autocast the convolution would round the stock float32 result, so that is never stored."""
    out_dtype = x.dtype if x.dtype == matmul_dtype(x) else None
    return nn.GroupNorm.forward(norm, x, activation=activation, out_dtype=out_dtype)


def _resnet_block(self: Any, input_tensor: Tensor, temb: Tensor | None) -> Tensor:
    """Channels-last throughout, where torch's group norm would make each image contiguous."""
    shortcut, activation = self.conv_shortcut, activation_name(self.nonlinearity)
    ends_channels_last = suggests_channels_last(input_tensor)
    x = input_tensor if ends_channels_last else layout.to_channels_last(input_tensor)
    hidden = _convolve(self.conv1, _norm_act(self.norm1, x, activation))
    if self.time_emb_proj is not None:
        temb = self.time_emb_proj(temb if self.skip_time_act else self.nonlinearity(temb))[:, :, None, None]
    if temb is not None:
        hidden = F.add(hidden, temb)
    hidden = _convolve(self.conv2, nn.Dropout.forward(self.dropout, _norm_act(self.norm2, hidden, activation)))
    if shortcut is not None:
        ends_channels_last = suggests_channels_last(shortcut.weight) or (ends_channels_last and not self.training)
        x = _convolve(shortcut, x)
    y = F.add(x, hidden)
    if self.output_scale_factor != 1:
        y = y / self.output_scale_factor
    return y if ends_channels_last else layout.to_contiguous(y)


def _is_plain_block(block: Any) -> bool:
    """Any other keeps its forward, and its layers their rules."""
    resamples = block.upsample is not None or block.downsample is not None
    is_known = isinstance(block.nonlinearity, STOCK_ACTIVATIONS)
    return is_known and not resamples and block.time_embedding_norm == "default"


def _parts(block: Any) -> str | None:
    """A hook on a convolution or on the dropout would see another layout."""
    if not _is_plain_block(block):
        return "it resamples, or has another activation or time embedding"
    convolutions = [block.conv1, block.conv2, block.conv_shortcut]
    parts = [(block.norm1, nn.GroupNorm), (block.norm2, nn.GroupNorm), activation_part(block.nonlinearity)]
    parts += [(block.dropout, nn.Dropout), *[(conv, nn.Conv2d) for conv in convolutions if conv is not None]]
    return why_not_fused(block, parts)


def _unusual_input(self: Any, input_tensor: Any = None, temb: Any = None, *deprecated: Any) -> str | None:
    x = input_tensor
    if deprecated or not (is_plain(x) and x.dim() == 4 and (temb is None or is_plain(temb))):
        return "its arguments are not a batch of images and their embedding"
    is_dense = x.is_contiguous() != x.is_contiguous(memory_format=torch.channels_last)
    return None if is_dense else "its images have no clear layout"


RULES = {
    "diffusers.models.resnet.ResnetBlock2D": Rule(
        ("block", "norm", "conv", "activation", "dropout"),
        _resnet_block,
        concerns=_is_plain_block,
        parts=_parts,
        inputs=_unusual_input,
    )
}
