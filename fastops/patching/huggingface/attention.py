"""Our attention behind transformers' own interfaces. A call that it cannot serve goes to the former attention."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastops import functional as F
from fastops.nn.fallback import say_once
from fastops.ops.attention.options import MAX_HEAD_SIZE
from fastops.ops.core.dtypes import matmul_dtype
from fastops.patching.gate import transformation, unknown_keyword, unusual_input
from fastops.patching.huggingface.carriers import eager_form
from fastops.patching.huggingface.internals import NAMES, PASSED_DOWN, attention_name, name_attention
from fastops.patching.huggingface.masks import Mask, boundaries, make_mask
from fastops.patching.huggingface.reading.eager import eager_function
from fastops.patching.huggingface.reading.probe import Probe

# In each module that has the config: the name of the attention that it had before.
FORMER = "_fastops_former_attention"

# Each changes the scores, if the former attention heeds it.
_MODIFIERS = ("softcap", "s_aux", "position_bias")
# The window is in the mask.
_KEYWORDS = PASSED_DOWN | {"dropout", "scaling", "sliding_window", "deterministic", *_MODIFIERS}
_SDPA_IGNORES_CAP = 'sdpa ignores its cap on the scores; load it with attn_implementation="eager"'
_SDPA_HEEDS = frozenset(_MODIFIERS) & frozenset(inspect.signature(ALL_ATTENTION_FUNCTIONS["sdpa"]).parameters)


def former_attention(module: nn.Module) -> str:
    """A model that was not patched, but given our name, falls back on the attention that every model has."""
    return module.__dict__.get(FORMER, "eager")


def attention_function(module: Any, name: str) -> Any:
    eager: Any = eager_function(module) if name == "eager" else None
    return ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)


@contextmanager
def former_name(module: Any) -> Iterator[None]:
    """Stock code reads the name from the config."""
    ours = attention_name(module.config)
    name_attention(module.config, former_attention(module))
    try:
        yield
    finally:
        name_attention(module.config, ours)


def _unheeded(module: Any, former: str, kwargs: dict[str, Any]) -> str | None:
    """Ours must do with each option what the former attention did."""
    heeds: Any = _SDPA_HEEDS if former == "sdpa" else ("softcap", "s_aux")
    if former == "eager":
        _, form, reason = eager_form.reading(module)
        if reason:
            return reason
        heeds, has_sinks = form
        if kwargs.get("s_aux") is not (module.sinks if has_sinks else None):
            return "its eager attention has other sinks than it is given"
        if kwargs.get("scaling") is None and "scaling" not in heeds:
            return "its eager attention has a scale of its own"
        heeds = (*heeds, "s_aux")
    for name in _MODIFIERS:
        if kwargs.get(name) is not None and name not in heeds:
            is_cap = name == "softcap" and former == "sdpa"
            return _SDPA_IGNORES_CAP if is_cap else f"{former} attention ignores its {name}"
    return None


def _is_causal(module: Any, kwargs: dict[str, Any]) -> bool:
    return getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]


def _why_not_masked(module: Any, former: str, mask: Any, shape: tuple[int, ...], kwargs: dict[str, Any]) -> str | None:
    batch, queries, keys = shape
    if mask is None:
        if former not in ("eager", "sdpa"):
            return "it has no mask"
        is_top_left = former == "sdpa" and _is_causal(module, kwargs) and queries not in (1, keys)
        return "it is causal from its first key on" if is_top_left else None
    if not isinstance(mask, Mask):
        return "its mask was made elsewhere, as a 4-D one is"
    if mask.exposed is not None:
        return "its model computes on the mask"
    if mask.causal is None:
        return "its mask was asked for with an unknown argument"
    if mask.shape != (batch, 1, queries, keys):
        return "its mask is for other sizes"
    if former != "eager" and mask.causal != _is_causal(module, kwargs):
        return "its is_causal differs from its mask"
    is_taken = mask.dense is not None or mask.cu_seqlens is not None or kwargs.get("cu_seq_lens_q") is not None
    return (
        "it has a bias beside a dense or packed mask" if is_taken and kwargs.get("position_bias") is not None else None
    )


def _why_not(module: Any, tensors: tuple[Tensor, ...], mask: Any, kwargs: dict[str, Any]) -> str | None:
    if kwargs.get("output_attentions"):
        return "its weights were asked for"
    if reason := transformation() or unknown_keyword(kwargs, _KEYWORDS) or unusual_input(tensors):
        return reason
    (query, key, value), former = tensors, former_attention(module)
    if query.dim() != 4 or key.dim() != 4 or key.shape[0] != query.shape[0] or key.shape[:3] != value.shape[:3]:
        return "its queries, keys and values are not [batch, heads, length, head size]"
    if max(query.shape[3], value.shape[3]) > MAX_HEAD_SIZE:
        return f"its head size is above {MAX_HEAD_SIZE}"
    if matmul_dtype(key) != matmul_dtype(query) or matmul_dtype(value) != matmul_dtype(query):
        return "its queries, keys and values differ in dtype"
    shape = (query.shape[0], query.shape[2], key.shape[2])
    return _why_not_masked(module, former, mask, shape, kwargs) or _unheeded(module, former, kwargs)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    qkv: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, length, head size], and gives [batch, length, heads, head size].

    `qkv` is a tensor of which all three are views, and which then gets its gradient in one piece.
    """
    if type(query) is Probe:
        return module.stands_for[0].attend(query, key, value, attention_mask, kwargs)
    mask, former = attention_mask, former_attention(module)
    if reason := _why_not(module, (query, key, value), mask, kwargs):
        if former != "sdpa" and isinstance(mask, Mask) and mask.exposed is not None:
            former = "eager"  # The others take no additive mask.
        say_once(module, f"runs {former} attention", reason)
        with former_name(module) if former.startswith("flash_") else nullcontext():  # That one reads the name.
            mask = mask.stock(former) if isinstance(mask, Mask) else mask
            mask = mask.to(query.device) if isinstance(mask, Tensor) else mask
            return attention_function(module, former)(module, query, key, value, mask, **kwargs)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options: dict[str, Any] = {
        "scale": kwargs.get("scaling"),
        "softcap": kwargs.get("softcap"),
        "sinks": kwargs.get("s_aux"),
        "attn_mask": kwargs.get("position_bias"),
        "dropout_p": kwargs.get("dropout", 0.0) if former != "eager" or module.training else 0.0,
        "deterministic": bool(kwargs.get("deterministic")),
    }
    if mask is None:
        options["causal"] = former == "sdpa" and _is_causal(module, kwargs)
    elif mask.dense is not None:
        options["attn_mask"] = mask.dense
    else:
        options |= {"causal": mask.causal, "window": mask.window, "key_mask": mask.key_mask}
        options |= {"key_lengths": mask.key_lengths, "cu_seqlens": mask.cu_seqlens}
        if mask.cu_seqlens is None and mask.key_lengths is None and q.shape[1] == k.shape[1]:
            options["cu_seqlens"] = _boundaries_beside(mask, module, q, kwargs)
    if qkv is not None:
        return F.packed_flash_attention(qkv, kv_heads=k.shape[2], **options), None
    return F.flash_attention(q, k, v, **options), None


def _boundaries_beside(mask: Mask, module: Any, q: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """FlashAttention finds packed sequences by their positions even beside a cache, where the mask ignores them."""
    given, positions, (batch, queries) = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids"), q.shape[:2]
    is_searched = given is None and mask.key_mask is None and queries > 1
    if is_searched and positions is not None and positions.dim() == 2 and former_attention(module).startswith("flash_"):
        return boundaries((positions.diff() == 1).expand(batch, queries - 1))
    return given


for _name in NAMES:
    AttentionInterface.register(_name, attend)
    AttentionMaskInterface.register(_name, make_mask)  # Without one, padding would be dropped silently.
