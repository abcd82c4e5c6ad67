"""Rules for timm's norms, GELUs, Attention and Mlp, and for the Block of its vision transformers."""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.fallback import say_once
from fastops.nn.fusable import Part, is_bare, is_plain, parameters_of, why_not_fused
from fastops.nn.sublayers import Attention, Branch, FeedForward, feed_forward, pre_norm_block, rate_of
from fastops.ops.attention.options import MAX_HEAD_SIZE
from fastops.ops.core.copy import merge_dims
from fastops.ops.core.dtypes import matmul_dtype
from fastops.patching.gate import FALLS_BACK, stock_of
from fastops.patching.layers import ACTIVATIONS, STOCK_ACTIVATIONS, activation_name, activation_part, kind_of, requiring
from fastops.patching.rule import Rule, qualified_name

_Identity = torch.nn.Identity
_ATTENTION, MLP = "timm.layers.attention.Attention", "timm.layers.mlp.Mlp"
# Optional layers that the fused block has no place for.
_BLOCK_EXTRAS = ("ls1", "drop_path1", "ls2", "drop_path2")
_ATTENTION_EXTRAS = ("q_norm", "k_norm", "norm")


def _layer_norm(self: Any, x: Tensor) -> Tensor:
    return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


def _layer_norm_2d(self: Any, x: Tensor) -> Tensor:
    return _layer_norm(self, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _rms_norm(self: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


def _rms_norm_2d(self: Any, x: Tensor) -> Tensor:
    dtype = x.dtype if self.weight is None else torch.promote_types(x.dtype, self.weight.dtype)
    rows = x.permute(0, 2, 3, 1)
    return F.rms_norm(rows, self.normalized_shape, self.weight, self.eps, out_dtype=dtype).permute(0, 3, 1, 2)


def _unusual_image(self: Any, x: Tensor) -> str | None:
    """The stock forward keeps its input's layout, and autocast may widen its result."""
    if x.dim() != 4 or not x.is_contiguous(memory_format=torch.channels_last):
        return "its input is not channels-last"
    is_wide = x.dtype == torch.float32 or (self.weight is not None and self.weight.dtype == torch.float32)
    return None if is_wide or not torch.is_autocast_enabled() else "it has no float32 weight under autocast"


def _gelu(self: Any, input: Tensor) -> Tensor:
    return F.gelu(input)


def _gelu_tanh(self: Any, input: Tensor) -> Tensor:
    return F.gelu(input, "tanh")


ACTIVATIONS.update({_gelu: "gelu", _gelu_tanh: "gelu_tanh"})


def _attention_dropout(attention: Any) -> float:
    return attention.attn_drop.p if attention.training else 0.0


def _attention(self: Any, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    """It calls every layer, so any may be hooked or adapted."""
    gate = None if self.gate is None else F.sigmoid(self.gate(x))
    qkv = self.qkv(x).reshape(*x.shape[:2], 3 * self.num_heads, self.head_dim)
    if attn_mask is None and is_bare(self.q_norm, _Identity) and is_bare(self.k_norm, _Identity):
        mixed = F.packed_flash_attention(qkv, causal=is_causal, dropout_p=_attention_dropout(self))
    else:
        q, k, v = qkv.transpose(1, 2).chunk(3, 1)
        options = (attn_mask, _attention_dropout(self), is_causal)
        mixed = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v, *options).transpose(1, 2)
    y = self.norm(merge_dims(mixed, 2, 4))
    return self.proj_drop(self.proj(y if gate is None else F.mul(y, gate)))


def _unusual_attention(attention: Any) -> str | None:
    if not attention.fused_attn:  # Those who set this hook attn_drop, to see the weights.
        return "fused_attn=False is not supported"
    return f"its head size is over {MAX_HEAD_SIZE}" if attention.head_dim > MAX_HEAD_SIZE else None


def _unusual_tokens(self: Any, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> str | None:
    if not (is_plain(x) and x.dim() == 3 and x.numel() > 0):
        return "its input is empty, or not [batch, length, width]"
    if attn_mask is None:
        return None
    if attn_mask.dtype not in (torch.bool, torch.float32, x.dtype, matmul_dtype(x)):
        return "its mask has an unusual dtype"
    return "it was given both a mask and is_causal" if is_causal else None


def _feed_forward_of(mlp: Any) -> FeedForward:
    return FeedForward(
        parameters_of(mlp.fc1), activation_name(mlp.act) or "", rate_of(mlp.drop1), parameters_of(mlp.fc2)
    )


def mlp_forward(self: Any, x: Tensor) -> Tensor:
    return F.dropout(feed_forward(x, _feed_forward_of(self)), self.drop2.p, self.drop2.training)


def is_plain_mlp(mlp: Any) -> bool:
    """Any other only calls its layers, each of which has its own rule."""
    is_known = isinstance(mlp.act, STOCK_ACTIVATIONS) or qualified_name(type(mlp.act)) in _GELUS
    return is_known and type(mlp.norm) is _Identity and not isinstance(mlp.fc1, torch.nn.Conv2d)


def _parts(module: Any, names: tuple[str, ...], kind: Any) -> list[Part]:
    return [(module._modules.get(name), kind) for name in names]


def _mlp_parts(mlp: Any) -> str | None:
    parts = _parts(mlp, ("fc1", "fc2"), nn.Linear) + _parts(mlp, ("drop1", "drop2"), nn.Dropout)
    return why_not_fused(mlp, [*parts, activation_part(mlp.act), (mlp.norm, _Identity)])


def _is_centered(norm: Any) -> bool:
    return kind_of(norm) is not nn.RMSNorm


def _block(self: Any, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    attention, mlp = self.attn, self.mlp
    options = {"attn_mask": attn_mask, "causal": is_causal, "dropout_p": _attention_dropout(attention)}
    qkv, out = parameters_of(attention.qkv), parameters_of(attention.proj)
    output = pre_norm_block(
        x,
        Branch(self.norm1, _is_centered(self.norm1), rate_of(attention.proj_drop)),
        Attention(qkv, out, attention.num_heads, attention.head_dim, options),
        Branch(self.norm2, _is_centered(self.norm2), rate_of(mlp.drop2)),
        _feed_forward_of(mlp),
    )
    if output is None:
        output = stock_of(self).core(self, x, attn_mask, is_causal)
        say_once(self, FALLS_BACK, "its parameters have unusual shapes or dtypes")
    return output


def _is_plain_block(block: Any) -> bool:
    """Any other keeps its forward, which adds the branches and leaves the rest to its layers' rules."""
    attention, mlp = block.attn, block.mlp
    if qualified_name(type(attention)) != _ATTENTION or qualified_name(type(mlp)) != MLP:
        return False
    extras = _parts(block, _BLOCK_EXTRAS, _Identity) + _parts(attention, _ATTENTION_EXTRAS, _Identity)
    if any(type(layer) is not _Identity for layer, _ in extras) or getattr(attention, "gate", None) is not None:
        return False
    return is_plain_mlp(mlp) and not getattr(mlp.drop1, "p", 0)


def _block_parts(block: Any) -> str | None:
    attention, mlp = block.attn, block.mlp
    norms = [(norm, nn.LayerNorm if _is_centered(norm) else nn.RMSNorm) for norm in (block.norm1, block.norm2)]
    outer = [*norms, (attention, _attention), (mlp, mlp_forward), *_parts(block, _BLOCK_EXTRAS, _Identity)]
    if reason := why_not_fused(block, outer):
        return reason
    if attention.gate is not None or rate_of(mlp.drop1):
        return "it has a gate, or dropout inside its MLP"
    inner = _parts(attention, ("qkv", "proj"), nn.Linear) + _parts(attention, _ATTENTION_EXTRAS, _Identity)
    return why_not_fused(block, [*inner, (attention.proj_drop, nn.Dropout)])


def _norm(forward: Any, kind: Any = None, inputs: Any = Rule.inputs) -> Rule:
    # A fast norm rounds its weights under autocast, or is apex's.
    return Rule(("norm",), forward, kind, is_pure=True, obstacle=requiring(_fast_norm=False), inputs=inputs)


_GELUS = {"timm.layers.activations.GELU": _gelu, "timm.layers.activations.GELUTanh": _gelu_tanh}
MLP_FAMILIES = ("mlp", "linear", "activation", "dropout")
RULES = {
    "timm.layers.norm.LayerNorm": _norm(_layer_norm, nn.LayerNorm),
    "timm.layers.norm.LayerNorm2d": _norm(_layer_norm_2d),
    "timm.layers.norm.RmsNorm": _norm(_rms_norm, nn.RMSNorm),
    "timm.layers.norm.RmsNorm2d": _norm(_rms_norm_2d, inputs=_unusual_image),
    **{name: Rule(("activation",), forward, is_pure=True) for name, forward in _GELUS.items()},
    _ATTENTION: Rule(("attention",), _attention, obstacle=_unusual_attention, inputs=_unusual_tokens),
    MLP: Rule(MLP_FAMILIES, mlp_forward, is_pure=True, concerns=is_plain_mlp, parts=_mlp_parts),
    "timm.models.vision_transformer.Block": Rule(
        ("block", "attention", "norm", *MLP_FAMILIES),
        _block,
        is_pure=True,
        concerns=_is_plain_block,
        parts=_block_parts,
        inputs=_unusual_tokens,
    ),
}
