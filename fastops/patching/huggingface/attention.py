"""Our attention behind transformers' own interfaces. A call that it cannot serve goes to the former attention."""

import sys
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
from fastops.patching.huggingface.internals import PASSED_DOWN
from fastops.patching.huggingface.masks import Mask, boundaries, make_mask

# The second stands in for FlashAttention. transformers reads meaning into a name with "flash" or "sdpa" in it.
NAMES = NAME, PACKING_NAME = "fastops", "fastops_packing"
# In each module that has the config: the name of the attention that it had before.
FORMER = "_fastops_former_attention"

_KEYWORDS = PASSED_DOWN | {"dropout", "scaling", "softcap", "sliding_window"}  # The window is in the mask.


def former_attention(module: nn.Module) -> str:
    """A model that was not patched, but given our name, falls back on the attention that every model has."""
    return module.__dict__.get(FORMER, "eager")


def attention_function(module: Any, name: str) -> Any:
    eager: Any = _eager_attention(module) if name in ("eager", None) else None
    return ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)


def _eager_attention(module: nn.Module) -> Any:
    """That of the file which defines the module, whose class FSDP may have derived from."""
    homes = [sys.modules[cls.__module__] for cls in type(module).__mro__]
    return next(iter([home.eager_attention_forward for home in homes if hasattr(home, "eager_attention_forward")]))


@contextmanager
def former_name(module: Any) -> Iterator[None]:
    """Stock code reads the name from the config."""
    ours, module.config._attn_implementation = module.config._attn_implementation, former_attention(module)
    try:
        yield
    finally:
        module.config._attn_implementation = ours


def _why_not(module: Any, tensors: tuple[Tensor, ...], mask: Any, kwargs: dict[str, Any]) -> str | None:
    if not isinstance(mask, Mask):
        return "its mask was made elsewhere, as a 4-D one is"
    if mask.causal is None:
        return "its mask was asked for with an unknown argument"
    if kwargs.get("output_attentions"):
        return "its weights were asked for"
    is_causal, former = kwargs.get("is_causal"), former_attention(module)
    if former != "eager" and mask.causal != (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        return "its is_causal differs from its mask"
    if former == "sdpa" and kwargs.get("softcap") is not None:
        return 'sdpa ignores its cap on the scores; load it with attn_implementation="eager"'
    if reason := transformation() or unknown_keyword(kwargs, _KEYWORDS) or unusual_input(tensors):
        return reason
    query, key, value = tensors
    if query.shape[-1] > MAX_HEAD_SIZE or value.shape[-1] != query.shape[-1]:
        return f"its heads have several sizes, or one above {MAX_HEAD_SIZE}"
    is_mixed = matmul_dtype(key) != matmul_dtype(query) or matmul_dtype(value) != matmul_dtype(query)
    return "its queries, keys and values differ in dtype" if is_mixed else None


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
    mask = attention_mask
    if reason := _why_not(module, (query, key, value), mask, kwargs):
        former = former_attention(module)
        say_once(module, f"runs {former} attention", reason)
        with former_name(module) if former.startswith("flash_") else nullcontext():  # That one reads the name.
            mask = mask.request.stock_mask(former) if isinstance(mask, Mask) else mask
            mask = mask.to(query.device) if isinstance(mask, Tensor) else mask
            return attention_function(module, former)(module, query, key, value, mask, **kwargs)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = {
        "scale": kwargs.get("scaling"),
        "softcap": kwargs.get("softcap"),
        "dropout_p": kwargs.get("dropout", 0.0),
    }
    if mask.dense is not None:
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
    if is_searched and positions is not None and former_attention(module).startswith("flash_"):
        return boundaries((positions.diff() == 1).expand(batch, queries - 1))
    return given


for _name in NAMES:
    AttentionInterface.register(_name, attend)
    AttentionMaskInterface.register(_name, make_mask)  # Without one, padding would be dropped silently.
