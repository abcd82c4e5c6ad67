"""Names our attention in one model's config, and takes the name out again."""

import copy
import functools
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from fastops.nn.fallback import say_once
from fastops.patching.huggingface import carriers
from fastops.patching.huggingface.attention import FORMER, former_attention
from fastops.patching.huggingface.internals import (
    NAME,
    NAMES,
    PACKING_NAME,
    attention_name,
    name_attention,
    resume_with,
)

_BATCHING = "init_continuous_batching"


def _with_config(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(vars(module).get("config"), PreTrainedConfig)]


def _sharing(backbone: Any, model: nn.Module) -> list[Any]:
    """The modules that read the backbone's choice of attention. Layers that PEFT has replicated have their own."""
    configs = {id(module.config) for module in (backbone, *carriers.attentions_of(backbone))}
    return [module for module in _with_config(model) if id(module.config) in configs]


def note_former(backbone: Any, former: str) -> None:
    for module in _sharing(backbone, backbone):
        vars(module).setdefault(FORMER, former)


def switch_on(backbone: Any, model: nn.Module) -> None:
    """The choice of attention lives in the config, which other models may share, so this one gets a copy."""
    former = attention_name(backbone.config)
    if former not in NAMES:
        # An encoder and its decoder have one config, so neither may mind.
        if any(carriers.why_minds(m) for m in _sharing(backbone, model) if type(m).forward is not nn.Module.forward):
            return
        copies: dict[int, Any] = {}
        for module in _with_config(model):
            module.config = copy.deepcopy(module.config, copies)
        for module in _sharing(backbone, model):
            name_attention(module.config, PACKING_NAME if former.startswith("flash_") else NAME)
            vars(module)[FORMER] = former
    note_former(backbone, former_attention(backbone))
    for owner in _generators(backbone, model):
        vars(owner)[_BATCHING] = functools.partial(_start_batching, owner, backbone)


def switch_off(backbone: Any, model: nn.Module) -> None:
    former = former_attention(backbone)
    for module in _sharing(backbone, model):
        vars(module).pop(FORMER, None)
        if attention_name(module.config) in NAMES:
            name_attention(module.config, former)
    for owner in _generators(backbone, model):
        vars(owner).pop(_BATCHING, None)


def _generators(backbone: Any, model: nn.Module) -> list[Any]:
    sharing = [module for module in _with_config(model) if hasattr(type(module), _BATCHING)]
    return [module for module in sharing if backbone.config is module.config]


def _start_batching(model: Any, backbone: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Continuous batching accepts only transformers' own attentions. Ours comes back when its manager stops."""
    start, ours = getattr(type(model), _BATCHING), attention_name(model.config)
    if ours not in NAMES:
        return start(model, *args, **kwargs)
    say_once(backbone, "runs transformers' attention", "continuous batching has a paged cache")
    name_attention(model.config, former_attention(backbone))
    try:
        manager = start(model, *args, **kwargs)
    except BaseException:
        name_attention(model.config, ours)
        raise
    resume_with(manager, ours)
    return manager
