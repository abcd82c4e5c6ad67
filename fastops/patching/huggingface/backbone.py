"""The rule for a model's stack of layers: our attention runs whenever nothing else would meet our mask."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastops.ops.attention.options import MAX_HEAD_SIZE
from fastops.ops.core import torch_internals
from fastops.ops.core.torch_internals import not_traced
from fastops.patching import swap
from fastops.patching.gate import stock_of
from fastops.patching.huggingface.attention import NAMES, former_attention, former_name
from fastops.patching.huggingface.internals import RENAMES_ARGUMENT, ROUTES_HUB_KERNELS
from fastops.patching.huggingface.masks import Mask, no_padding
from fastops.patching.huggingface.switch import note_former
from fastops.patching.proof import name_of
from fastops.patching.rule import CHECKPOINTING, Forward
from fastops.patching.stock import Stock, unsharded

_STOCK_NAMES = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")

CARRIER_DECORATORS = (RENAMES_ARGUMENT, ROUTES_HUB_KERNELS, CHECKPOINTING)
# The classes through which the mask passes.
_carriers: dict[type, Stock] = {}


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Given no mask, transformers would wait for the GPU to look for packed sequences, where there can be none."""
    tokens = args[0] if len(args) == 1 else None if args else kwargs.get("input_ids")
    others = ("attention_mask", "position_ids", "past_key_values", "cache")
    if tokens is not None and tokens.dim() == 2 and all([kwargs.get(name) is None for name in others]):
        kwargs["attention_mask"] = no_padding(tokens)
    return stock_of(self).core(self, *args, **kwargs)


def hand_back(stock: Forward, backbone: Any, /, *args: Any, **kwargs: Any) -> Any:
    if backbone.config._attn_implementation not in NAMES:
        return stock(backbone, *args, **kwargs)
    former = former_attention(backbone)
    if not torch.compiler.is_compiling():
        note_former(backbone, former)  # for layers that are new since patch
    if "attention_mask" in kwargs:  # generate may have made it already.
        kwargs["attention_mask"] = _as_stock(kwargs["attention_mask"], former)
    with former_name(backbone):
        return stock(backbone, *args, **kwargs)


def _as_stock(mask: Any, former: str) -> Any:
    if isinstance(mask, dict):
        return {kind: _as_stock(each, former) for kind, each in mask.items()}
    return mask.request.stock_mask(former) if isinstance(mask, Mask) else mask


def _mask_carriers(backbone: Any) -> list[nn.Module]:
    """Each layer, inside any wrapper of torch's, and its attention."""
    found = []
    for layer in backbone.layers if "layers" in backbone._modules else backbone.h:
        while unsharded(type(layer)).__module__.startswith("torch.") and len(layer._modules) == 1:
            (layer,) = layer._modules.values()
        found += [
            layer,
            *[layer._modules[name] for name in ("self_attn", "attn", "crossattention") if name in layer._modules],
        ]
    return found


def _why_not_carried_by(module: Any, config: Any) -> str | None:
    cls = unsharded(type(module))
    if cls not in _carriers or not _carriers[cls].proof.holds():
        if torch.compiler.is_compiling():
            return "its code has changed since it was last read"
        _carriers[cls] = Stock(cls, CARRIER_DECORATORS)
    if swap.has_foreign_forward(module):
        return "something else has replaced its forward"
    own = module.__dict__.get("config", config)
    if own is not config and own._attn_implementation != config._attn_implementation:
        return "its config names another attention"
    return _carriers[cls].why_not_run_by(module)


def _could_see_mask(module: nn.Module) -> bool:
    """torch's own hooks, such as FSDP's, pass arguments on as they are."""
    hooks = [hook for key, hook in module._forward_hooks.items() if key in module._forward_hooks_with_kwargs]
    return any([not _is_torchs(hook) for hook in (*hooks, *module._forward_pre_hooks.values())])


def _is_torchs(hook: Any) -> bool:
    return (hook.__module__ or "").startswith("torch.")


@not_traced
def _has_global_hook_on_inputs() -> bool:
    return not all(map(_is_torchs, torch_internals.global_hooks_on_inputs()))


@not_traced
def _replaced_function(former: str) -> str | None:
    """The models' eager attention is part of their fingerprints. The others keep to transformers' interface."""
    tables: list[Any] = [ALL_MASK_ATTENTION_FUNCTIONS, *[ALL_ATTENTION_FUNCTIONS] * (former != "eager")]
    for table in tables:
        function = inspect.unwrap(table[former], stop=lambda outer: name_of(outer) != RENAMES_ARGUMENT)
        if not name_of(function).startswith("transformers."):
            return f"something else has been registered as {former!r}"
    if former == "sdpa" and name_of(nn.functional.scaled_dot_product_attention) != "scaled_dot_product_attention":
        return "something else has replaced torch's scaled_dot_product_attention"
    return None


def _unknown_code(backbone: Any, carriers: list[nn.Module], former: str) -> str | None:
    config = backbone.config
    for module in carriers:
        if reason := _why_not_carried_by(module, config):
            return f"of its {type(module).__name__}: {reason}"
    return _replaced_function(former)


def parts(backbone: Any) -> str | None:
    if (name := backbone.config._attn_implementation) not in NAMES:
        return f"its attention has been set to {name!r}"
    carriers = _mask_carriers(backbone)
    if any([_could_see_mask(module) for module in carriers]) or _has_global_hook_on_inputs():
        return "a hook on one of its layers is to see the stock mask"
    return _unknown_code(backbone, carriers, former_attention(backbone))


def inputs(backbone: Any, /, *_: Any, output_attentions: Any = None, **__: Any) -> str | None:
    """GPT-2's layers do not tell their attention function."""
    is_asked = backbone.config.output_attentions if output_attentions is None else output_attentions
    return "the attention's weights were asked for" if is_asked else None


def first_obstacle(backbone: Any) -> str | None:
    config, carriers = backbone.config, _mask_carriers(backbone)
    name = config._attn_implementation or "eager"
    if name not in (*_STOCK_NAMES, *NAMES):
        return f"it has an attention of its own, {name!r}"
    if config.output_attentions:
        return "its config asks for the attention's weights"
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_size > MAX_HEAD_SIZE:
        return f"its head size, {head_size}, is above {MAX_HEAD_SIZE}"
    return _unknown_code(backbone, carriers, former_attention(backbone) if name in NAMES else name)
