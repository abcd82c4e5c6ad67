"""The experts of a mixture, for any class that uses transformers' experts interface.

That interface promises what the weights are called and how they lie, so the class's own forward need not be read.
"""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops.nn.fallback import say_once
from fastops.nn.fusable import why_not_fused
from fastops.nn.gate_form import options_of
from fastops.patching.huggingface.internals import (
    APPLY_GATE,
    OTHER_EXPERT_FLAGS,
    experts_name,
    is_stock_experts_function,
)
from fastops.patching.huggingface.reading.gate import gate_form
from fastops.patching.layers import activation_name, activation_part


def obstacle(experts: Any) -> str | None:
    if not is_stock_experts_function(name := experts_name(experts.config)):
        return f"its experts implementation, {name}, is not one of transformers' own"
    for flag, default in OTHER_EXPERT_FLAGS.items():
        if (value := getattr(experts, flag, default)) != default:
            return f"{flag}={value!r} is not supported"
    if experts.has_gate:
        gate_form.reading(experts)  # Now, since a compiled model cannot be read.
    return None


def _fused_gate(experts: Any) -> dict[str, Any] | str:
    """The options for `moe`, or the reason why there are none."""
    if not experts.has_gate:
        return "it has no gate"
    _, form, failure = gate_form.reading(experts)
    if failure:
        return failure
    if (
        APPLY_GATE in experts.__dict__
        or getattr(type(experts), APPLY_GATE) is not form.function
        or not form.proof.holds()
    ):
        return f"something else has replaced its {APPLY_GATE}"
    if form.layer is None:
        return options_of(form.gate)
    layer = getattr(experts, form.layer)
    return why_not_fused(experts, [activation_part(layer)]) or {
        **options_of(form.gate),
        "activation": activation_name(layer),
    }


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    first, options = "gate_up_proj" if self.has_gate else "up_proj", _fused_gate(self)
    if isinstance(options, str):
        say_once(self, "calls its activation between two grouped products", options)
        options = {"activation": getattr(self, APPLY_GATE) if self.has_gate else self.act_fn}
    matrices = [getattr(self, first), self.down_proj]
    if self.is_transposed:
        matrices = [matrix.mT for matrix in matrices]
    if self.has_bias:
        options = {**options, "b_gate_up": getattr(self, f"{first}_bias"), "b_down": self.down_proj_bias}
    if hidden_states.dtype == torch.float64:  # Some routers work in float32 whatever the model does.
        top_k_weights = F.cast(top_k_weights, torch.float64)
    y = F.moe(hidden_states, matrices[0], matrices[1], top_k_index, top_k_weights, **options)
    return F.cast(y, hidden_states.dtype)
