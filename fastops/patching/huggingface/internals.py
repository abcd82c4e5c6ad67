"""What the rules know of transformers beyond its models' code and its documented interfaces."""

import inspect
from typing import Any

from transformers.integrations import moe
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.utils import output_capturing

from fastops.nn.fusable import IDLE_HOOK_TESTS
from fastops.ops.core.torch_internals import not_traced
from fastops.patching.proof import name_of
from fastops.patching.rule import CHECKPOINTING

# Ours, among transformers' attentions. The second stands in for FlashAttention. transformers reads meaning into a name
# with "flash" or "sdpa" in it.
NAMES = NAME, PACKING_NAME = "fastops", "fastops_packing"
IMPLEMENTATION = "_attn_implementation"
# How the models name their attention functions and their arguments.
INTERFACE, EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
MASK, TABLES, CACHES = "attention_mask", "position_embeddings", ("cache", "past_key_values", "layer_past")

# Decorators of a forward, which stay around ours.
RENAMES_ARGUMENT = "transformers.utils.deprecation.wrapped_func"
DECORATORS = (
    *(RENAMES_ARGUMENT, CHECKPOINTING, "kernels.*.new_forward", "torch.utils._contextlib.*"),
    *[f"transformers.{home}.wrapper" for home in ("utils.generic", "utils.output_capturing", "modeling_rope_utils")],
)
# What accelerate's mixed precision and TRL's trainers put around a model's forward.
TRAINERS_WRAPPERS = (
    *("accelerate.utils.operations.forward", "*accelerate.utils.operations.ConvertOutputsToFp32*"),
    *("torch.amp.autocast_mode.decorate_autocast", "trl.trainer.utils._fused_forward"),
)

# What a model hands down through every layer to the attention function, which either heeds it or has no use for it.
PASSED_DOWN = frozenset(
    {"position_ids", "use_cache", "cache_position", "is_causal", "token_type_ids"}
    | {"labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
)

APPLY_GATE = "_apply_gate"
_EXPERT_FLAGS = ("experts_class", "experts_interface", "is_concatenated", "is_transposed", "has_bias", "has_gate")
# What else a class of experts may declare, with the values that ask for nothing.
OTHER_EXPERT_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in _EXPERT_FLAGS
}


def uses_experts_interface(cls: type[Any]) -> bool:
    """The quantised experts have interfaces of their own."""
    if name_of(cls.forward) != "transformers.integrations.moe.forward":
        return False
    return inspect.getclosurevars(cls.forward).nonlocals.get("experts_interface") is moe.ALL_EXPERTS_FUNCTIONS


def experts_name(config: Any) -> str:
    return config._experts_implementation or "eager"


@not_traced
def is_stock_experts_function(name: str) -> bool:
    function = moe.ALL_EXPERTS_FUNCTIONS.get(name)
    return name == "eager" if function is None else name_of(function).startswith("transformers.integrations.")


def attention_name(config: Any) -> str:
    return config._attn_implementation or "eager"


def name_attention(config: Any, name: str) -> None:
    """In this config alone. The public way also sets those inside it."""
    config._attn_implementation_internal = name


def loss_function_of(model: Any) -> Any:
    """The property of that name, without the warning that would break a compiled graph."""
    if hasattr(model, "_loss_function") or getattr(model, "loss_type", None) in LOSS_MAPPING:
        return model.loss_function
    return LOSS_MAPPING["ForCausalLM"]


def resume_with(manager: Any, name: str) -> None:
    """Continuous batching gives a model this attention when it stops."""
    manager._original_attn_impl = name


def _captures_nothing_now(hook: Any) -> bool:
    """Asking once for hidden states leaves a hook on every layer for good."""
    if name_of(hook) != "transformers.utils.output_capturing.output_capturing_hook":
        return False
    key = inspect.getclosurevars(hook).nonlocals.get("key")
    return key is not None and key not in (output_capturing._active_collector.get() or ())


IDLE_HOOK_TESTS.append(_captures_nothing_now)
