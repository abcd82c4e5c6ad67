"""Names our attention in one model's config, and takes the name out again."""

import copy
import functools
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from fastops.nn.fallback import say_once
from fastops.patching.huggingface.attention import FORMER, NAME, NAMES, PACKING_NAME, former_attention

_BATCHING = "init_continuous_batching"


def _with_config(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(vars(module).get("config"), PreTrainedConfig)]


def note_former(backbone: Any, former: str) -> None:
    for module in _with_config(backbone):
        vars(module).setdefault(FORMER, former)


def switch_on(backbone: Any, model: nn.Module) -> None:
    """The choice of attention lives in the config, which other models may share, so this one gets a copy."""
    former = backbone.config._attn_implementation or "eager"
    if former not in NAMES:
        copies: dict[int, Any] = {}
        for module in _with_config(model):
            module.config = copy.deepcopy(module.config, copies)
        for module in _with_config(backbone):  # Layers that PEFT has replicated each have their own.
            module.config._attn_implementation = PACKING_NAME if former.startswith("flash_") else NAME
            vars(module)[FORMER] = former
    note_former(backbone, former_attention(backbone))
    for owner in _generators(backbone, model):
        vars(owner)[_BATCHING] = functools.partial(_start_batching, owner, backbone)


def switch_off(backbone: Any, model: nn.Module) -> None:
    for module in _with_config(backbone):
        former = vars(module).pop(FORMER, "eager")
        if module.config._attn_implementation in NAMES:
            module.config._attn_implementation = former
    for owner in _generators(backbone, model):
        vars(owner).pop(_BATCHING, None)


def _generators(backbone: Any, model: nn.Module) -> list[Any]:
    return [m for m in _with_config(model) if hasattr(type(m), _BATCHING) and m.config is backbone.config]


def _start_batching(model: Any, backbone: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Continuous batching accepts only transformers' own attentions. Ours comes back when its manager stops."""
    start, ours = getattr(type(model), _BATCHING), model.config._attn_implementation
    if ours not in NAMES:
        return start(model, *args, **kwargs)
    say_once(backbone, "runs transformers' attention", "continuous batching has a paged cache")
    model.config._attn_implementation = former_attention(backbone)
    try:
        manager = start(model, *args, **kwargs)
    except BaseException:
        model.config._attn_implementation = ours
        raise
    manager._original_attn_impl = ours
    return manager
