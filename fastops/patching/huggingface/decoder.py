"""Forwards for the attention module and the decoder layer of the families with RoPE."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastops import functional as F
from fastops.ops.dtypes import accumulator, matmul_dtype
from fastops.ops.pre_norm import normed_gated_mlp, normed_projections
from fastops.patching.huggingface import layers
from fastops.patching.rule import only_runs, stock_class

Tables = tuple[Tensor, Tensor]


def _mix(
    module: Any, projected: Any, tables: Tables, mask: Any, cache: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """From the three projections to the input of the fourth, by whichever attention the config names."""
    q, k, v = [x.unflatten(-1, (-1, module.head_dim)) for x in projected]
    if "q_norm" in module._modules:
        q, k = module.q_norm(q), module.k_norm(k)
    # The tables hold each angle twice. Converted here, they need no copy in each of four kernels.
    cos, sin = [table[..., : table.shape[-1] // 2].to(accumulator(q.dtype)).contiguous() for table in tables]
    q, k, v = F.rope(q, cos, sin).transpose(1, 2), F.rope(k, cos, sin).transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx)

    options = {"dropout": module.attention_dropout if module.training else 0.0, "scaling": module.scaling}
    if window := getattr(module, "sliding_window", getattr(module.config, "sliding_window", None)):
        options["sliding_window"] = window
    if module.config.model_type == "gemma2":  # Gemma 3 has the attribute too, and does not use it.
        options["softcap"] = module.attn_logit_softcapping
    eager = sys.modules[stock_class(module).__module__].eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
    mixed, weights = attend(module, q, k, v, mask, **options, **kwargs)
    return mixed.flatten(2), weights


def self_attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Tables,
    attention_mask: Any = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    projected = [layer(hidden_states) for layer in (self.q_proj, self.k_proj, self.v_proj)]
    mixed, weights = _mix(self, projected, position_embeddings, attention_mask, past_key_values, kwargs)
    return self.o_proj(mixed), weights


def _is_bare(layer: Any) -> bool:
    attention, mlp = layer.self_attn, layer.mlp
    return (
        only_runs(attention, self_attention)
        and layers.are_bare_linears(attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        and only_runs(mlp, layers.gated_mlp)
        and only_runs(layer.input_layernorm, layers.llama_norm)
        and only_runs(layer.post_attention_layernorm, layers.llama_norm)
    )


def decoder_layer(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Adds both residuals in the products' epilogues, and keeps neither norm's result for backward.

    Where that cannot be done, or the compiler fuses for itself, the stock forward calls the patched parts.
    """
    is_one_half_type = hidden_states.dtype in (torch.float32, matmul_dtype(hidden_states))
    is_fusable = not args and not torch.compiler.is_compiling() and is_one_half_type and _is_bare(self)
    weights = layers.gated_weights(self.mlp) if is_fusable else None
    activation = layers.fusable_activation(self.mlp.act_fn) if weights else None
    if not (weights and activation):
        return stock_class(self).forward(self, hidden_states, *args, **kwargs)

    attention, first, second = self.self_attn, self.input_layernorm, self.post_attention_layernorm
    qkv = [(layer.weight, layer.bias) for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    x, *projected = normed_projections(hidden_states, first.weight, first.variance_epsilon, qkv)
    tables, mask, cache = [
        kwargs.pop(key, None) for key in ("position_embeddings", "attention_mask", "past_key_values")
    ]
    mixed, _ = _mix(attention, projected, tables, mask, cache, kwargs)
    x = F.linear(mixed, attention.o_proj.weight, attention.o_proj.bias, residual=x)
    return normed_gated_mlp(x, second.weight, second.variance_epsilon, weights, activation)
