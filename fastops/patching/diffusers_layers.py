"""The rule for diffusers' ResnetBlock2D, of which its U-Nets and autoencoders are mostly made."""

from typing import Any

import torch
from torch import Tensor

from fastops import nn
from fastops.nn.block_call import branch_dropout
from fastops.nn.conv_norm import geometry_of
from fastops.nn.fusable import Part, is_plain, parameters_of, why_not_fused
from fastops.nn.sublayers import rate_of
from fastops.ops.blocks.diffusion_block import Options, Weights, diffusion_block
from fastops.ops.core.checks import check_shape
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.layout import suggests_channels_last
from fastops.ops.core.memo import by_signature
from fastops.ops.image.conv import conv_options
from fastops.ops.image.conv_kernels import output_shape
from fastops.ops.image.group_norm import group_norm_options
from fastops.patching import layout
from fastops.patching.layers import STOCK_ACTIVATIONS, activation_name, activation_part
from fastops.patching.rule import Rule

_LAYERS = ("norm1", "conv1", "norm2", "conv2", "conv_shortcut")


@by_signature
def _checked(x: Tensor, activation: str, settings: Any, *weights: Parameters) -> tuple[Any, ...]:
    """Each layer's options, from its settings and its parameters. The shortcut may be absent."""
    dtype = matmul_dtype(x)

    def of_norm(place: int, images: Tensor) -> Any:
        groups, eps = settings[place]
        return group_norm_options(images, groups, *weights[place], eps, activation, images.dtype)

    def of_conv(place: int, images: Tensor) -> tuple[Any, Tensor]:
        """And a stand-in for its result."""
        filters: Any = weights[place]
        options = conv_options(images, *filters, 2, False, *settings[place], None)._replace(channels_last=True)
        return options, x.new_empty((), dtype=dtype).expand(output_shape(images, filters.weight, *options[1:]))

    first, hidden = of_conv(1, x)
    second, result = of_conv(3, hidden)
    beside, summand = of_conv(4, x) if len(weights) == len(_LAYERS) else (first, x)
    check_shape("ResnetBlock2D", "the shortcut", summand, result.shape)
    return of_norm(0, x), first, of_norm(2, hidden), second, beside, dtype


def _resnet_block(self: Any, input_tensor: Tensor, temb: Tensor | None) -> Tensor:
    """Channels-last throughout, where torch's group norm would make each image contiguous."""
    held, ends_channels_last = self._modules, suggests_channels_last(input_tensor)
    x = input_tensor if ends_channels_last else layout.to_channels_last(input_tensor)
    layers = [held[name] for name in _LAYERS if held.get(name) is not None]
    weights: Any = [parameters_of(layer) for layer in layers]
    activation, settings = activation_name(held["nonlinearity"]) or "", [_settings(layer) for layer in layers]
    norm1, conv1, norm2, conv2, shortcut, dtype = _checked(x, activation, settings, *weights)
    if temb is not None:
        temb = held["time_emb_proj"](temb if self.skip_time_act else held["nonlinearity"](temb))
        sizes = (x.shape[0], weights[1].weight.shape[0])
        temb = to_dtype(temb if temb.shape == sizes else temb.expand(sizes), dtype)
    if len(weights) == len(_LAYERS):
        ends_channels_last = suggests_channels_last(weights[-1].weight) or (ends_channels_last and not self.training)
    else:
        weights.append(None)
    options = Options(norm1, conv1, norm2, branch_dropout(rate_of(held["dropout"]), x), conv2, shortcut, dtype)
    y = diffusion_block(x, temb, Weights(*weights), options)
    if self.output_scale_factor != 1:
        y = y / self.output_scale_factor
    return y if ends_channels_last else layout.to_contiguous(y)


def _settings(layer: Any) -> tuple[Any, ...]:
    return (layer.num_groups, layer.eps) if isinstance(layer, torch.nn.GroupNorm) else geometry_of(layer)


def _is_plain_block(block: Any) -> bool:
    """Any other keeps its forward, and its layers their rules."""
    resamples = block.upsample is not None or block.downsample is not None
    is_known = isinstance(block.nonlinearity, STOCK_ACTIVATIONS)
    return is_known and not resamples and block.time_embedding_norm == "default"


def _parts(block: Any) -> str | None:
    """A hook on a convolution or on the dropout would see another layout."""
    if not _is_plain_block(block):
        return "it resamples, or has another activation or time embedding"
    held = block._modules
    parts: list[Part] = [(held.get(name), nn.GroupNorm if "norm" in name else nn.Conv2d) for name in _LAYERS]
    parts = parts[: -1 if held.get("conv_shortcut") is None else None]
    parts += [activation_part(held.get("nonlinearity")), (held.get("dropout"), nn.Dropout)]
    return why_not_fused(block, parts)


def _unusual_input(self: Any, input_tensor: Any = None, temb: Any = None, *deprecated: Any) -> str | None:
    x = input_tensor
    if deprecated or not (is_plain(x) and x.dim() == 4 and (temb is None or is_plain(temb))):
        return "its arguments are not a batch of images and their embedding"
    if (temb is None) != (self._modules.get("time_emb_proj") is None):
        return "it has an embedding without a projection, or the reverse"
    if temb is not None and (temb.dim() != 2 or temb.shape[0] not in (1, x.shape[0])):
        return "its embedding is not one for each image"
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
