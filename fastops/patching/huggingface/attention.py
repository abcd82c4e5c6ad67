"""Our attention behind transformers' own interfaces, and the switch that points one model at it."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from fastops import functional as F
from fastops.ops.attention.options import MAX_HEAD_SIZE
from fastops.patching.huggingface.masks import CausalMask, boundaries, make_mask

# The second stands in for FlashAttention. transformers reads meaning into a name with "flash" or "sdpa" in it.
NAME, PACKING_NAME = "fastops", "fastops_packing"
_FORMER = "_fastops_former_attention"


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    qkv: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, head size], and gives [batch, length, heads, head size].

    `qkv` is a tensor of which all three are views, and which then gets its gradient in one piece.
    """
    if kwargs.get("output_attentions"):
        raise ValueError(
            "fastops.patch: our attention never stores its weights; for output_attentions=True, patch with"
            ' skip=["attention"] a model that has attn_implementation="eager"'
        )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    queries, keys = q.shape[1], k.shape[1]
    options: dict[str, Any] = {}
    if isinstance(attention_mask, CausalMask):
        window, key_mask, key_lengths, cu_seqlens = attention_mask
        if cu_seqlens is None and key_lengths is None and queries == keys:
            cu_seqlens = kwargs.get("cu_seq_lens_q")
        options = {"window": window, "key_mask": key_mask, "key_lengths": key_lengths, "cu_seqlens": cu_seqlens}
        options["causal"] = True
    elif attention_mask is not None:
        options = {"attn_mask": attention_mask[..., :keys]}
    elif queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        # No mask means what it does to torch: the first query sees the first key.
        k, v, options = k[:, :queries], v[:, :queries], {"causal": True}
    options |= {"scale": scaling, "softcap": softcap, "dropout_p": dropout}
    if qkv is not None:
        return F.packed_flash_attention(qkv, kv_heads=k.shape[2], **options), None
    return F.flash_attention(q, k, v, **options), None


def attend_within_sequences(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """FlashAttention finds packed sequences by their positions even beside a cache, where the mask ignores them."""
    positions, (batch, _, queries, _) = kwargs.get("position_ids"), query.shape
    is_unpadded = isinstance(mask, CausalMask) and mask.key_mask is None and mask.cu_seqlens is None
    if is_unpadded and positions is not None and kwargs.get("cu_seq_lens_q") is None and 1 < queries == key.shape[2]:
        kwargs["cu_seq_lens_q"] = boundaries((positions.diff() == 1).expand(batch, queries - 1))
    return attend(module, query, key, value, mask, **kwargs)


for _name, _function in ((NAME, attend), (PACKING_NAME, attend_within_sequences)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, make_mask)  # Without one, padding would be dropped silently.


def obstacle(backbone: Any) -> str | None:
    config = backbone.config
    current = config._attn_implementation or "eager"
    if current not in ("eager", "sdpa", "flex_attention", NAME, PACKING_NAME) and not current.startswith("flash_"):
        return f"it has an attention of its own, {current!r}"
    if config.output_attentions:
        return "its config asks for the attention's weights"
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return f"its head size, {head_size}, is above {MAX_HEAD_SIZE}" if head_size > MAX_HEAD_SIZE else None


def switch_on(backbone: Any, model: nn.Module) -> None:
    """The choice of attention lives in the config, which other models may share, so this one gets a copy."""
    former = backbone.config._attn_implementation
    if former in (NAME, PACKING_NAME):
        return
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)
    vars(backbone)[_FORMER] = former
    backbone.config._attn_implementation = PACKING_NAME if str(former).startswith("flash_") else NAME


def switch_off(backbone: Any) -> None:
    former = vars(backbone).pop(_FORMER, backbone.config._attn_implementation)
    if backbone.config._attn_implementation in (NAME, PACKING_NAME):
        backbone.config._attn_implementation = former
