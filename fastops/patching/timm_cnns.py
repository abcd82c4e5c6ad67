"""Rules for timm's ConvNeXt block, and for the blocks of its EfficientNets and MobileNets."""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.conv_norm import Unit, conv_norms, geometry_of
from fastops.nn.fusable import is_bare, is_plain, parameters_of, why_not_fused
from fastops.nn.sublayers import rate_of
from fastops.ops.blocks.convnext_block import Options, Weights, convnext_block
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.memo import by_signature
from fastops.ops.image.conv import conv_options
from fastops.ops.layers import mlp as mlp_layer
from fastops.ops.matrix.mlp import check_mlp
from fastops.ops.rows.norm import norm_options
from fastops.patching import norm_act, timm_layers
from fastops.patching.layers import STOCK_ACTIVATIONS, activation_name, activation_part, kind_of
from fastops.patching.rule import Rule, qualified_name
from fastops.patching.squeeze_excite import excitation_of, excite

_Identity = torch.nn.Identity


@by_signature
def _checked(x: Tensor, eps: float, activation: str, geometry: Any, *layers: Any) -> tuple[Any, Any]:
    """The options of the convolution and of the norm."""
    conv, (weight, bias), up, down = layers
    filtering = conv_options(x, *conv, 2, False, *geometry, None)._replace(channels_last=True)
    rows = x.new_empty((0, conv.weight.shape[0]), dtype=matmul_dtype(x))
    check_mlp("mlp", rows, None, activation, up, down)
    return filtering, norm_options("layer_norm", rows, None, rows.shape[1:], weight, bias, eps, rows.dtype, "torch")


def _convnext_block(self: Any, x: Tensor) -> Tensor:
    held, gamma = self._modules, self.gamma
    conv, norm, mlp = held["conv_dw"], held["norm"], held["mlp"]._modules
    layers: Any = [parameters_of(layer) for layer in (conv, norm, mlp["fc1"], mlp["fc2"])]
    activation = activation_name(mlp["act"]) or ""
    before = _checked(x, norm.eps, activation, geometry_of(conv), *layers)
    dtype = before[1].dtype
    # A scale starts at 1e-6, and would take float16 weights to zero.
    scale_after = gamma if dtype == torch.float16 else None
    weights = Weights._make([*layers, None if gamma is None or scale_after is not None else Parameters(gamma)])
    wide = dtype if gamma is None else torch.promote_types(dtype, gamma.dtype)
    ends = held["drop_path"], held["shortcut"]
    is_plain_sum = type(ends[0]) is type(ends[1]) is _Identity and scale_after is None
    if is_plain_sum and is_bare(ends[0], _Identity) and is_bare(ends[1], _Identity):
        residual = to_dtype(x, torch.promote_types(wide, x.dtype)).permute(0, 2, 3, 1)
        options = Options(*before, mlp_layer.Options(activation, residual.dtype))
        return convnext_block(x, residual, weights, options, dtype).permute(0, 3, 1, 2)
    y = convnext_block(x, None, weights, Options(*before, mlp_layer.Options(activation, dtype)), dtype)
    y = to_dtype(y, wide) if scale_after is None else F.mul(y, scale_after)
    return ends[0](y.permute(0, 3, 1, 2)) + ends[1](x)


def _is_plain_convnext_block(block: Any) -> bool:
    """Any other keeps its forward, and its layers their rules."""
    is_centered = isinstance(block.norm, torch.nn.LayerNorm)
    is_plain_mlp = qualified_name(type(block.mlp)) == timm_layers.MLP and timm_layers.is_plain_mlp(block.mlp)
    return is_centered and is_plain_mlp and type(block.conv_dw) is torch.nn.Conv2d and not block.use_conv_mlp


def _convnext_parts(block: Any) -> str | None:
    held = block._modules
    conv, norm, mlp = held.get("conv_dw"), held.get("norm"), held.get("mlp")
    if reason := why_not_fused(block, [(conv, nn.Conv2d), (norm, nn.LayerNorm), (mlp, timm_layers.mlp_forward)]):
        return reason
    inner, gamma = held["mlp"]._modules, block.gamma
    if block.use_conv_mlp or rate_of(inner["drop1"]) or rate_of(inner["drop2"]):
        return "its MLP has dropout, or is of convolutions"
    kinds = [(each.shape[:1], each.dtype) for each in parameters_of(inner["fc2"]) if each is not None]
    is_usual = gamma is None or (is_plain(gamma) and kinds == [(gamma.shape, gamma.dtype)] * len(kinds))
    return None if is_usual else "its gamma is not one number for each channel, in the dtype of its MLP"


def _not_images(self: Any, x: Tensor) -> str | None:
    return None if is_plain(x) and x.dim() == 4 else "its input is not a batch of images"


# A block's convolutions before its squeeze-and-excitation, and the one after, each with its norm.
_MOBILE_BLOCKS = {
    "DepthwiseSeparableConv": (("conv_dw", "bn1"), ("conv_pw", "bn2")),
    "InvertedResidual": (("conv_pw", "bn1"), ("conv_dw", "bn2"), ("conv_pwl", "bn3")),
}


def _is_fusable_unit(conv: Any, norm: Any) -> bool:
    if type(conv) is not torch.nn.Conv2d or qualified_name(type(norm)) != norm_act.BATCH_NORM_ACT:
        return False
    return type(norm.drop) is _Identity and isinstance(norm.act, (_Identity, *STOCK_ACTIVATIONS))


def _mobile_rule(names: tuple[tuple[str, str], ...]) -> Rule:
    def layers_of(block: Any) -> list[tuple[Any, Any]]:
        return [(block._modules.get(conv), block._modules.get(norm)) for conv, norm in names]

    def concerns(block: Any) -> bool:
        return block.conv_s2d is None and all([_is_fusable_unit(*unit) for unit in layers_of(block)])

    def parts(block: Any) -> str | None:
        """With the convolutions too, or `conv_norms` would call a norm, and then its activation a second time."""
        convs, norms = zip(*layers_of(block), strict=True)
        outer = [*[(conv, nn.Conv2d) for conv in convs], *[(norm, norm_act.batch_norm_act) for norm in norms]]
        if reason := why_not_fused(block, outer):
            return reason
        acts = [norm._modules["act"] for norm in norms]
        inner = [(norm._modules["drop"], _Identity) for norm in norms]
        inner += [(act, _Identity) if type(act) is _Identity else activation_part(act) for act in acts]
        return why_not_fused(block, inner) or (None if block.conv_s2d is None else "it has a conv_s2d")

    def forward(self: Any, x: Tensor) -> Tensor:
        units: list[Unit] = [(conv, norm, activation_name(norm._modules["act"])) for conv, norm in layers_of(self)]
        held = self._modules
        # The norm adds a residual before its activation, and this block after.
        adds = self.has_skip and units[-1][2] is None and is_bare(held["drop_path"], _Identity)
        residual, se = x if adds else None, held["se"]
        excites = kind_of(se) is excite
        if is_bare(held["aa"], _Identity) and is_bare(se, excite if excites else _Identity):
            excitation = excitation_of(se) if excites else None
            y = conv_norms(self, units, x, residual, are_norms_bare=True, excitation=excitation)
        else:
            y = se(held["aa"](conv_norms(self, units[:-1], x, are_norms_bare=True)))
            y = conv_norms(self, units[-1:], y, residual, are_norms_bare=True)
        return self.drop_path(y) + x if self.has_skip and not adds else y

    return Rule(("block", "norm", "conv", "activation"), forward, concerns=concerns, parts=parts, inputs=_not_images)


RULES = {
    "timm.models.convnext.ConvNeXtBlock": Rule(
        ("block", "norm", "conv", *timm_layers.MLP_FAMILIES),
        _convnext_block,
        concerns=_is_plain_convnext_block,
        parts=_convnext_parts,
        inputs=_not_images,
    ),
    **{f"timm.models._efficientnet_blocks.{name}": _mobile_rule(names) for name, names in _MOBILE_BLOCKS.items()},
}
