"""torch.nn.MultiheadAttention. Its masks are True where a query may not look, and ours where it may."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.fallback import say_once
from fastops.nn.fusable import fusable, is_plain, unusual_weights
from fastops.ops.attention.options import MAX_HEAD_SIZE
from fastops.ops.core.copy import merge_dims

RUNS_TORCH = "runs PyTorch's forward"


class Masks(NamedTuple):
    """As torch takes them."""

    attn_mask: Tensor | None
    key_padding_mask: Tensor | None
    is_causal: bool

    def is_only_causal(self) -> bool:  # No property, which torch 2.10 cannot trace on a named tuple.
        """torch trusts the hint, and then never reads the mask, unless there is padding or the weights are wanted."""
        return self.is_causal and self.key_padding_mask is None


def unusual_options(attention: Any) -> str | None:
    if attention.bias_k is not None or attention.bias_v is not None:
        return "add_bias_kv=True is not supported"
    if attention.add_zero_attn:
        return "add_zero_attn=True is not supported"
    if attention.head_dim > MAX_HEAD_SIZE:
        return f"its head size is over {MAX_HEAD_SIZE}"
    reason = unusual_weights(attention.out_proj, allow_dtensors=True)
    return reason and f"of its out_proj: {reason}"


def unusual_call(attention: Any, query: Tensor, key: Tensor, value: Tensor, masks: Masks) -> str | None:
    """Most of these are mistakes, which torch then explains."""
    if not all([is_plain(x) and x.numel() > 0 for x in (query, key, value)]):
        return "an input is empty, or no plain floating-point tensor"
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        return "the shapes of its inputs do not fit"
    along = 1 if attention.batch_first and query.dim() == 3 else 0
    batch = (query.shape[1 - along],) if query.dim() == 3 else ()
    if batch and key.shape[1 - along] != batch[0]:
        return "the shapes of its inputs do not fit"
    scores = (query.shape[along], key.shape[along])
    per_head = ((batch[0] if batch else 1) * attention.num_heads, *scores)
    for mask, shapes in ((masks.attn_mask, [scores, per_head]), (masks.key_padding_mask, [(*batch, scores[1])])):
        if mask is not None and not (
            (mask.dtype == torch.bool or is_plain(mask))
            and any([mask.dim() == len(shape) and mask.shape == shape for shape in shapes])
        ):
            return "a mask has an unusual shape or dtype"
    return "is_causal is set without a mask" if masks.is_causal and masks.attn_mask is None else None


def is_inference(module: nn.Module, attention: Any, x: Tensor) -> bool:
    """What all of torch's fast paths require. `module` is `attention`, or the layer that holds it."""
    if module.training or x.dim() != 3 or not attention.batch_first or attention.num_heads % 2:
        return False
    if attention.in_proj_bias is None or torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not (torch.is_grad_enabled() and any([tensor.requires_grad for tensor in (x, *module.parameters())]))


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
    return F.cast(mask, dtype)


def _per_head(mask: Tensor, heads: int) -> Tensor:
    return mask if mask.dim() == 2 else mask.unflatten(0, (-1, heads))


def _bias(masks: Masks, heads: int, dtype: torch.dtype) -> Tensor | None:
    """Both masks as one, to add to [batch, heads, queries, keys]."""
    mask, padding, _ = masks
    bias = None if mask is None else _per_head(_additive(mask, dtype), heads)
    if padding is None:
        return bias
    padding = _additive(padding, dtype)[:, None, None]
    return padding if bias is None else F.add(bias, padding)


def flash_options_of(attention: Any, masks: Masks) -> dict[str, Any]:
    """Boolean padding stays apart from the other mask, since every path takes it, and skips what it hides."""
    (mask, padding, _), heads = masks, attention.num_heads
    options = {"dropout_p": attention.dropout if attention.training else 0.0}
    if masks.is_only_causal():
        return {**options, "causal": True}
    if padding is not None and padding.dtype != torch.bool:
        dtype = padding.dtype if mask is None else torch.promote_types(padding.dtype, mask.dtype)
        return {**options, "attn_mask": _bias(masks, heads, dtype)}
    if mask is not None:
        options["attn_mask"] = _per_head(~mask if mask.dtype == torch.bool else mask, heads)
    return options if padding is None else {**options, "key_mask": ~padding}


def _in_projection(attention: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """As [batch, length, heads, head size]. Those that have one input are one product, and stay packed."""
    weight, bias, width = attention.in_proj_weight, attention.in_proj_bias, attention.embed_dim
    if weight is None or key is not value:
        inputs, sizes = [query, key, value], [width] * 3
    else:
        inputs, sizes = ([query], [3 * width]) if query is key else ([query, key], [width, 2 * width])
    if weight is None:
        weights = [attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight]
    else:
        weights = weight.split(sizes) if len(sizes) > 1 else [weight]
    biases = bias.split(sizes) if bias is not None and len(sizes) > 1 else [bias] * len(sizes)
    products = [F.linear(x, w, b) for x, w, b in zip(inputs, weights, biases, strict=True)]
    parts = [x.unflatten(-1, (-1, attention.head_dim)) for x in products]
    if query.dim() == 2:
        return [x[None] for x in parts]
    return parts if attention.batch_first else [x.transpose(0, 1) for x in parts]


def _unpacked(parts: list[Tensor], heads: int) -> list[Tensor]:
    return [x for part in parts for x in (part.split(heads, 2) if part.shape[2] > heads else [part])]


def _without_weights(attention: Any, parts: list[Tensor], masks: Masks) -> Tensor:
    options = flash_options_of(attention, masks)
    if len(parts) == 1:
        return F.packed_flash_attention(parts[0], **options)
    q, k, v = _unpacked(parts, attention.num_heads)
    if not masks.is_only_causal():
        return F.flash_attention(q, k, v, **options)
    # torch aligns the first query with the first key, and flash_attention the last with the last.
    q, k, v = [x.transpose(1, 2) for x in (q, k, v)]
    return F.scaled_dot_product_attention(q, k, v, dropout_p=options["dropout_p"], is_causal=True).transpose(1, 2)


def _with_weights(attention: Any, parts: list[Tensor], masks: Masks) -> tuple[Tensor, Tensor]:
    """FlashAttention never holds the weights, so they are written out."""
    q, k, v = [x.transpose(1, 2) for x in _unpacked(parts, attention.num_heads)]
    scale = q.new_full((), attention.head_dim**-0.5, dtype=torch.promote_types(q.dtype, torch.float32))
    scores = F.matmul(F.mul(q, scale), k.transpose(2, 3))
    if (bias := _bias(masks, attention.num_heads, scores.dtype)) is not None:
        scores = F.add(scores, bias)
    weights = F.dropout(F.softmax(scores, -1), attention.dropout, attention.training)
    return F.matmul(weights, v).transpose(1, 2), weights


def attend(
    attention: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    masks: Masks,
    *,
    need_weights: bool = False,
    sequence_major: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output, and each head's weights. `sequence_major` lays the output out so, whatever its shape."""
    is_batched, batch_first = inputs[0].dim() == 3, attention.batch_first
    if not is_batched and masks.key_padding_mask is not None:
        masks = Masks(masks.attn_mask, masks.key_padding_mask[None], masks.is_causal)
    parts, weights = _in_projection(attention, *inputs), None
    if need_weights:
        mixed, weights = _with_weights(attention, parts, masks)
    else:
        mixed = _without_weights(attention, parts, masks)
    swaps = is_batched and (sequence_major or not batch_first)
    rows = merge_dims(mixed.transpose(0, 1) if swaps else mixed, 2, 4)
    output = F.linear(rows if is_batched else rows.squeeze(0), attention.out_proj.weight, attention.out_proj.bias)
    return output.transpose(0, 1) if swaps and batch_first else output, weights


def multihead_attention(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    masks = Masks(attn_mask, key_padding_mask, is_causal)
    # A caller may `view` the output, which only torch's fast path lays out batch first.
    is_fast = query is key and key is value and not has_float_mask(masks) and is_inference(self, self, query)
    output, weights = attend(self, (query, key, value), masks, need_weights=need_weights, sequence_major=not is_fast)
    if weights is None:
        return output, None
    weights = F.mean(weights, 1) if average_attn_weights else weights
    return output, weights if query.dim() == 3 else weights.squeeze(0)


def has_float_mask(masks: Masks) -> bool:
    return any([mask is not None and mask.dtype != torch.bool for mask in (masks.attn_mask, masks.key_padding_mask)])


def why_not_attended(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> str | None:
    return unusual_call(self, query, key, value, Masks(attn_mask, key_padding_mask, is_causal))


@fusable
class MultiheadAttention(nn.MultiheadAttention):
    """Pass `need_weights=False` for FlashAttention."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        arguments = (query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        if reason := unusual_options(self) or why_not_attended(self, *arguments):
            say_once(self, RUNS_TORCH, reason)
            return super().forward(*arguments)
        return multihead_attention(self, *arguments)
