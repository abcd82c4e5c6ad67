"""What the rules know of transformers beyond its models' code and its documented interfaces."""

import inspect
from typing import Any

from transformers.utils import output_capturing

from fastops.nn.fusable import IDLE_HOOK_TESTS
from fastops.patching.proof import name_of

# Decorators of a forward. The first two change nothing in a call that the rules accept.
RENAMES_ARGUMENT = "transformers.utils.deprecation.wrapped_func"
ROUTES_HUB_KERNELS = "kernels.*.new_forward"
READS_CONFIG = "transformers.utils.generic.wrapper"
CAPTURES_OUTPUTS = "transformers.utils.output_capturing.wrapper"
UPDATES_ROPE = "transformers.modeling_rope_utils.wrapper"
NO_GRAD = "torch.utils._contextlib.*"

# What a model hands down through every layer to the attention function, which either heeds it or has no use for it.
PASSED_DOWN = frozenset(
    {"position_ids", "use_cache", "cache_position", "is_causal", "token_type_ids"}
    | {"labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
)


def _captures_nothing_now(hook: Any) -> bool:
    """Asking once for hidden states leaves a hook on every layer for good."""
    if name_of(hook) != "transformers.utils.output_capturing.output_capturing_hook":
        return False
    key = inspect.getclosurevars(hook).nonlocals.get("key")
    return key is not None and key not in (output_capturing._active_collector.get() or ())


IDLE_HOOK_TESTS.append(_captures_nothing_now)
