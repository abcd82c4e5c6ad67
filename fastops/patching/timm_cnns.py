"""Rules for timm's ConvNeXt block, and for the blocks of its EfficientNets and MobileNets."""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.conv_norm import Unit, conv_norms
from fastops.nn.fusable import is_bare, is_plain, parameters_of, why_not_fused
from fastops.nn.sublayers import rate_of
from fastops.ops.core.dtypes import matmul_dtype
from fastops.patching import norm_act, timm_layers
from fastops.patching.layers import STOCK_ACTIVATIONS, activation_name, activation_part
from fastops.patching.rule import Rule, qualified_name

_Identity = torch.nn.Identity


def _scaled_layer(layer: Any, scale: Tensor | None) -> tuple[Any, Any]:
    weight, bias = parameters_of(layer)
    if scale is None:
        return weight, bias
    return F.mul(layer.weight, scale[:, None]), None if bias is None else F.mul(bias, scale)


def _convnext_block(self: Any, x: Tensor) -> Tensor:
    """The layer scale goes into the last weight, which leaves the product's epilogue to add the shortcut."""
    norm, mlp, gamma = self.norm, self.mlp, self.gamma
    rows = self.conv_dw(x).permute(0, 2, 3, 1)
    dtype = matmul_dtype(rows)
    rows = F.layer_norm(
        rows, norm.normalized_shape, norm.weight, norm.bias, norm.eps, out_dtype=dtype if dtype == rows.dtype else None
    )
    # A scale starts at 1e-6, and would take float16 weights to zero.
    scale_after = gamma if dtype == torch.float16 else None
    layers: Any = (*parameters_of(mlp.fc1), *_scaled_layer(mlp.fc2, gamma if scale_after is None else None))
    activation = activation_name(mlp.act) or ""
    if gamma is not None:
        dtype = torch.promote_types(dtype, gamma.dtype)
    is_plain_sum = type(self.drop_path) is type(self.shortcut) is _Identity and scale_after is None
    if is_plain_sum and is_bare(self.drop_path, _Identity) and is_bare(self.shortcut, _Identity):
        residual = F.cast(x, torch.promote_types(dtype, x.dtype)).permute(0, 2, 3, 1)
        return F.mlp(rows, *layers, activation=activation, residual=residual).permute(0, 3, 1, 2)
    y = F.mlp(rows, *layers, activation=activation)
    y = F.cast(y, dtype) if scale_after is None else F.mul(y, scale_after)
    return self.drop_path(y.permute(0, 3, 1, 2)) + self.shortcut(x)


def _is_plain_convnext_block(block: Any) -> bool:
    """Any other keeps its forward, and its layers their rules."""
    is_centered = isinstance(block.norm, torch.nn.LayerNorm)
    is_plain_mlp = qualified_name(type(block.mlp)) == timm_layers.MLP and timm_layers.is_plain_mlp(block.mlp)
    return is_centered and is_plain_mlp and not block.use_conv_mlp


def _convnext_parts(block: Any) -> str | None:
    if reason := why_not_fused(block, [(block.norm, nn.LayerNorm), (block.mlp, timm_layers.mlp_forward)]):
        return reason
    if block.use_conv_mlp or rate_of(block.mlp.drop1) or rate_of(block.mlp.drop2):
        return "its MLP has dropout, or is of convolutions"
    gamma = block.gamma
    is_usual = gamma is None or (is_plain(gamma) and gamma.shape == block.mlp.fc2.weight.shape[:1])
    return None if is_usual else "its gamma is not one number for each channel"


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
        y = self.se(self.aa(conv_norms(self, units[:-1], x, are_norms_bare=True)))
        # The norm adds a residual before its activation, and this block after.
        adds = self.has_skip and units[-1][2] is None and is_bare(self.drop_path, _Identity)
        y = conv_norms(self, units[-1:], y, x if adds else None, are_norms_bare=True)
        return self.drop_path(y) + x if self.has_skip and not adds else y

    return Rule(("block", "norm", "conv", "activation"), forward, concerns=concerns, parts=parts, inputs=_not_images)


RULES = {
    "timm.models.convnext.ConvNeXtBlock": Rule(
        ("block", "norm", *timm_layers.MLP_FAMILIES),
        _convnext_block,
        concerns=_is_plain_convnext_block,
        parts=_convnext_parts,
        inputs=_not_images,
    ),
    **{f"timm.models._efficientnet_blocks.{name}": _mobile_rule(names) for name, names in _MOBILE_BLOCKS.items()},
}
