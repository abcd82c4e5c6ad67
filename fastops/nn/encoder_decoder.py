"""torch.nn's TransformerEncoderLayer, TransformerDecoderLayer and TransformerEncoder.

Each is a forward, and a function with the same arguments that says why it cannot run. torch's forward then does, which
calls the layers one by one.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.drop_in import GELU, Dropout, LayerNorm, Linear, ReLU, SiLU
from fastops.nn.fallback import say_once
from fastops.nn.fusable import Part, fusable, parameters_of, why_not_fused
from fastops.nn.multihead import (
    RUNS_TORCH,
    Masks,
    MultiheadAttention,
    attend,
    flash_options_of,
    has_float_mask,
    is_inference,
    unusual_call,
    unusual_options,
)
from fastops.nn.sublayers import Attention, Branch, FeedForward, feed_forward, pre_norm_block, rate_of
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.layer import Parameters

_FUNCTIONS = ((nn.functional.relu, "relu"), (nn.functional.gelu, "gelu"), (nn.functional.silu, "silu"))
_MODULES = ((nn.ReLU, ReLU, "relu"), (nn.GELU, GELU, "gelu"), (nn.SiLU, SiLU, "silu"))
_ENCODER_KINDS = {
    "self_attn": MultiheadAttention,
    **dict.fromkeys(("linear1", "linear2"), Linear),
    **dict.fromkeys(("norm1", "norm2"), LayerNorm),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), Dropout),
}
_DECODER_KINDS = {**_ENCODER_KINDS, "multihead_attn": MultiheadAttention, "norm3": LayerNorm, "dropout3": Dropout}

Sublayer = Callable[[Tensor], Tensor]


def _activation(layer: Any) -> tuple[str | None, list[Part]]:
    """Its name in a fused op, and the module that is then not called."""
    activation = layer.activation
    for stock, ours, name in _MODULES:
        if isinstance(activation, stock):
            is_tanh = getattr(activation, "approximate", None) == "tanh"
            return "gelu_tanh" if is_tanh else name, [(activation, ours)]
    for function, name in _FUNCTIONS:
        if activation is function and not hasattr(function, "__wrapped__"):
            return name, []
    return None, []


def _unusual_layers(layer: Any, kinds: dict[str, Any]) -> str | None:
    name, parts = _activation(layer)
    if name is None:
        return "its activation is not ReLU, GELU or SiLU"
    held = layer._modules
    return why_not_fused(layer, [*[(held.get(name), kind) for name, kind in kinds.items()], *parts])


def unusual_encoder_layers(layer: Any) -> str | None:
    return _unusual_layers(layer, _ENCODER_KINDS)


def unusual_decoder_layers(layer: Any) -> str | None:
    return _unusual_layers(layer, _DECODER_KINDS)


def _feed_forward_of(layer: Any) -> FeedForward:
    up, down = parameters_of(layer.linear1), parameters_of(layer.linear2)
    return FeedForward(up, _activation(layer)[0] or "", rate_of(layer.dropout), down)


def _attention(attention: Any, masks: Masks, memory: Tensor | None, x: Tensor) -> Tensor:
    return attend(attention, (x, x, x) if memory is None else (x, memory, memory), masks)[0]


def _add_and_norm(norm: Any, update: Tensor | None, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    arguments = (norm.normalized_shape, norm.weight, norm.bias, norm.eps)
    if update is None:
        return F.layer_norm(x, *arguments, out_dtype=dtype), x
    return F.add_layer_norm(update, x, *arguments, out_dtype=dtype)


def _residual_stream(x: Tensor, norm_first: bool, steps: list[tuple[Any, Sublayer, Any]]) -> Tensor:
    """Each step is a norm, a sublayer and a dropout. A sum rides on the norm that follows it."""
    update = None
    for norm, sublayer, dropout in steps:
        normed, x = _add_and_norm(norm, update, x, matmul_dtype(x)) if norm_first else (x, x)
        update = F.dropout(sublayer(normed), dropout.p, dropout.training)
        if not norm_first:
            x, update = _add_and_norm(norm, update, x, None)[0], None
    return x if update is None else F.add(x, update)


def encoder_layer(
    self: Any,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    attention, mlp, masks = self.self_attn, _feed_forward_of(self), Masks(src_mask, src_key_padding_mask, is_causal)
    is_block = self.norm_first and attention.batch_first and src.dim() == 3 and attention.in_proj_weight is not None
    if is_block and not mlp.dropout:
        qkv, out = Parameters(attention.in_proj_weight, attention.in_proj_bias), parameters_of(attention.out_proj)
        mixer = Attention(qkv, out, attention.num_heads, attention.head_dim, flash_options_of(attention, masks))
        first, second = (
            Branch(self.norm1, True, rate_of(self.dropout1)),
            Branch(self.norm2, True, rate_of(self.dropout2)),
        )
        if (output := pre_norm_block(src, first, mixer, second, mlp)) is not None:
            return output
    steps: list[tuple[Any, Sublayer, Any]] = [
        (self.norm1, partial(_attention, attention, masks, None), self.dropout1),
        (self.norm2, partial(feed_forward, layers=mlp), self.dropout2),
    ]
    return _residual_stream(src, self.norm_first, steps)


def why_not_encoded(
    self: Any,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> str | None:
    attention, masks = self.self_attn, Masks(src_mask, src_key_padding_mask, is_causal)
    if reason := unusual_options(attention) or unusual_call(attention, src, src, src, masks):
        return reason
    if self.activation_relu_or_gelu and is_inference(self, attention, src):
        if has_float_mask(masks) and not masks.is_only_causal():
            return "PyTorch's inference fast path reads a float mask as a boolean one"
        if _activation(self)[0] != ("gelu" if self.activation_relu_or_gelu == 2 else "relu"):
            return "PyTorch's inference fast path computes another activation than the layer's"
    return None


def decoder_layer(
    self: Any,
    tgt: Tensor,
    memory: Tensor,
    tgt_mask: Tensor | None = None,
    memory_mask: Tensor | None = None,
    tgt_key_padding_mask: Tensor | None = None,
    memory_key_padding_mask: Tensor | None = None,
    tgt_is_causal: bool = False,
    memory_is_causal: bool = False,
) -> Tensor:
    own = Masks(tgt_mask, tgt_key_padding_mask, tgt_is_causal)
    cross = Masks(memory_mask, memory_key_padding_mask, memory_is_causal)
    steps: list[tuple[Any, Sublayer, Any]] = [
        (self.norm1, partial(_attention, self.self_attn, own, None), self.dropout1),
        (self.norm2, partial(_attention, self.multihead_attn, cross, memory), self.dropout2),
        (self.norm3, partial(feed_forward, layers=_feed_forward_of(self)), self.dropout3),
    ]
    return _residual_stream(tgt, self.norm_first, steps)


def why_not_decoded(
    self: Any,
    tgt: Tensor,
    memory: Tensor,
    tgt_mask: Tensor | None = None,
    memory_mask: Tensor | None = None,
    tgt_key_padding_mask: Tensor | None = None,
    memory_key_padding_mask: Tensor | None = None,
    tgt_is_causal: bool = False,
    memory_is_causal: bool = False,
) -> str | None:
    own = Masks(tgt_mask, tgt_key_padding_mask, tgt_is_causal)
    cross = Masks(memory_mask, memory_key_padding_mask, memory_is_causal)
    return (
        unusual_options(self.self_attn)
        or unusual_options(self.multihead_attn)
        or unusual_call(self.self_attn, tgt, tgt, tgt, own)
        or unusual_call(self.multihead_attn, tgt, memory, memory, cross)
    )


def _is_causal(mask: Tensor | None, length: int) -> bool:
    """Looking waits for the GPU, as in torch. A compiled graph reads the mask instead of breaking."""
    if mask is None or mask.shape != (length, length) or torch.compiler.is_compiling():
        return False
    return torch.equal(mask, nn.Transformer.generate_square_subsequent_mask(length, mask.device, mask.dtype))


def encoder(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """torch's makes boolean masks into floats, and padding could then no longer be skipped."""
    if is_causal is None:
        is_causal = _is_causal(mask, src.shape[1 if src.dim() == 3 and self.layers[0].self_attn.batch_first else 0])
    for layer in self.layers:
        src = layer(src, src_mask=mask, is_causal=is_causal is True, src_key_padding_mask=src_key_padding_mask)
    return src if self.norm is None else self.norm(src)


def why_not_stacked(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> str | None:
    if len(self.layers) == 0 or src.is_nested:
        return "it has no layers, or was given a nested tensor"
    first, padding = self.layers[0], src_key_padding_mask
    may_nest = mask is None and padding is not None and getattr(self, "use_nested_tensor", False)
    if may_nest and is_inference(first, first.self_attn, src):
        return "PyTorch's inference fast path drops the padded tokens"
    if all([each is None or each.is_floating_point() for each in (mask, padding)]):
        return None
    return why_not_fused(self, [(layer, TransformerEncoderLayer) for layer in self.layers])


def _with_our_layers(constructor: Callable[..., None], kinds: dict[str, Any]) -> Callable[..., None]:
    """Changing their classes keeps torch's initialisation, down to the random numbers that it draws."""

    @wraps(constructor)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        for name, kind in kinds.items():
            getattr(self, name).__class__ = kind

    return __init__


@fusable
class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    __init__ = _with_our_layers(nn.TransformerEncoderLayer.__init__, _ENCODER_KINDS)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        arguments = (src, src_mask, src_key_padding_mask, is_causal)
        if reason := unusual_encoder_layers(self) or why_not_encoded(self, *arguments):
            say_once(self, RUNS_TORCH, reason)
            return super().forward(*arguments)
        return encoder_layer(self, *arguments)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    __init__ = _with_our_layers(nn.TransformerDecoderLayer.__init__, _DECODER_KINDS)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        arguments = (tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        if reason := unusual_decoder_layers(self) or why_not_decoded(self, *arguments):
            say_once(self, RUNS_TORCH, reason)
            return super().forward(*arguments)
        return decoder_layer(self, *arguments)


class TransformerEncoder(nn.TransformerEncoder):
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        arguments = (src, mask, src_key_padding_mask, is_causal)
        if reason := why_not_stacked(self, *arguments):
            say_once(self, RUNS_TORCH, reason)
            return super().forward(*arguments)
        return encoder(self, *arguments)
