"""Forwards for the attention module and the decoder layer of the architectures with RoPE."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastops import functional as F
from fastops.ops.blocks.pre_norm import normed_gated_mlp, normed_projections
from fastops.ops.core.dtypes import matmul_dtype
from fastops.patching.huggingface import layers
from fastops.patching.huggingface.attention import NAME, PACKING_NAME
from fastops.patching.rule import only_runs, stock_class

Tables = tuple[Tensor, Tensor]


def _mix(
    module: Any, projected: Any, tables: Tables, mask: Any, cache: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """From the three projections, apart or in one tensor, to the input of the fourth, by whichever attention the config
    names.
    """
    cos, sin = [table[..., : table.shape[-1] // 2] for table in tables]  # They hold each angle twice.
    if isinstance(projected, Tensor):
        kv_heads = module.k_proj.weight.shape[0] // module.head_dim
        qkv = projected.unflatten(-1, (-1, module.head_dim))
        qkv = F.rope(qkv, cos, sin, heads=qkv.shape[2] - kv_heads)
        q, k, v = qkv.split_with_sizes([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
        if cache is None and module.config._attn_implementation in (NAME, PACKING_NAME):
            kwargs = {**kwargs, "qkv": qkv}
    else:
        q, k, v = [x.unflatten(-1, (-1, module.head_dim)) for x in projected]
        if "q_norm" in module._modules:
            q, k = module.q_norm(q), module.k_norm(k)
        q, k = F.rope(q, cos, sin), F.rope(k, cos, sin)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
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


def _project(attention: Any, norm: Any, x: Tensor) -> tuple[Tensor, Any]:
    """The stream, and the three projections of its norm. Stacking their weights pays only in training."""
    modules = attention.q_proj, attention.k_proj, attention.v_proj
    qkv = [(layer.weight, layer.bias) for layer in modules]
    if not torch.is_grad_enabled() or len({(weight.dtype, bias is None) for weight, bias in qkv}) > 1:
        normed = norm(x)
        return x, [layer(normed) for layer in modules]
    x, projected = normed_projections(x, norm.weight, norm.variance_epsilon, qkv)
    if "q_norm" in attention._modules:
        return x, projected.split_with_sizes([weight.shape[0] for weight, _ in qkv], -1)
    return x, projected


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
    x, projected = _project(attention, first, hidden_states)
    tables, mask, cache = [
        kwargs.pop(key, None) for key in ("position_embeddings", "attention_mask", "past_key_values")
    ]
    mixed, _ = _mix(attention, projected, tables, mask, cache, kwargs)
    x = F.linear(mixed, attention.o_proj.weight, attention.o_proj.bias, residual=x)
    return normed_gated_mlp(x, second.weight, second.variance_epsilon, weights, activation)
