"""Forwards for the rotary tables, the attention module and the decoder layer of the architectures with RoPE.

The architectures differ a little, and a module's proven code says how, by the names that it mentions.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops import functional as F
from fastops.nn.fusable import is_plain, why_not_fused
from fastops.ops.blocks.pre_norm import normed_gated_mlp, normed_projections
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.torch_internals import has_global_hooks
from fastops.patching.gate import stock_of
from fastops.patching.huggingface import layers
from fastops.patching.huggingface.attention import NAMES, attention_function
from fastops.patching.huggingface.layers import child
from fastops.patching.layers import activation_name

_NORMS = ("input_layernorm", "post_attention_layernorm")


class Tables(NamedTuple):
    """From code that is known to hold each angle twice, so that our kernel may read half."""

    cos: Tensor
    sin: Tensor


def rotary_tables(self: Any, *args: Any, **kwargs: Any) -> Tables:
    return Tables(*stock_of(self).core(self, *args, **kwargs))


def _why_not_rotated(hidden_states: Any, tables: Any) -> str | None:
    if not isinstance(tables, Tables):
        return "its RoPE tables are not those of a stock rotary embedding"
    if torch.is_grad_enabled() and (tables.cos.requires_grad or tables.sin.requires_grad):
        return "its RoPE tables are being trained"
    is_usual = is_plain(hidden_states) and hidden_states.dim() == 3 and is_plain(tables.cos)
    return None if is_usual else "its input is not a plain [batch, length, width]"


def _mix(
    module: Any, projected: Any, tables: Tables, mask: Any, cache: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """From the three projections, apart or in one tensor, to the input of the fourth, by whichever attention the config
    names.
    """
    names, implementation = stock_of(module).proof.names, module.config._attn_implementation
    cos, sin = [table[..., : table.shape[-1] // 2] for table in tables]
    options = {"dropout": module.attention_dropout if module.training else 0.0, "scaling": module.scaling}
    if isinstance(projected, Tensor):
        kv_heads = module.k_proj.weight.shape[0] // module.head_dim
        qkv = projected.unflatten(-1, (-1, module.head_dim))
        qkv = F.rope(qkv, cos, sin, heads=qkv.shape[2] - kv_heads)
        q, k, v = qkv.split_with_sizes([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
        if cache is None and implementation in NAMES:
            options["qkv"] = qkv
    else:
        q, k, v = [x.unflatten(-1, (-1, module.head_dim)) for x in projected]
        if "q_norm" in names:
            q, k = module.q_norm(q), module.k_norm(k)
        q, k = F.rope(q, cos, sin), F.rope(k, cos, sin)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx, **({"kwargs": kwargs} if "cache" in names else {}))

    if "sliding_window" in names:  # Mistral's is in the config.
        options["sliding_window"] = getattr(module.config if "getattr" in names else module, "sliding_window", None)
    if "softcap" in names:
        options["softcap"] = module.attn_logit_softcapping
    mixed, weights = attention_function(module, implementation)(module, q, k, v, mask, **options, **kwargs)
    return mixed.flatten(2), weights


def _cache(module: Any, by_position: Any, kwargs: dict[str, Any]) -> Any:
    return kwargs.pop("cache" if "cache" in stock_of(module).proof.names else "past_key_values", by_position)


def attention_parts(attention: Any) -> str | None:
    if "_kernel_funcs" in attention.__dict__ and has_global_hooks():  # The `kernels` package makes RoPE a module.
        return "a global hook is to see its RoPE"
    # Gemma 3 norms its heads in another order of dimensions than ours, which only its stock norm cannot tell.
    if "q_norm" not in stock_of(attention).proof.names or not attention.config.model_type.startswith("gemma"):
        return None
    return why_not_fused(attention, [(attention.q_norm, layers.gemma_norm), (attention.k_norm, layers.gemma_norm)])


def attention_inputs(
    self: Any, /, hidden_states: Any, position_embeddings: Any = None, *_: Any, **__: Any
) -> str | None:
    return _why_not_rotated(hidden_states, position_embeddings)


def self_attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Tables,
    attention_mask: Any = None,
    *cache: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    projected = [layer(hidden_states) for layer in (self.q_proj, self.k_proj, self.v_proj)]
    memory = _cache(self, cache[0] if cache else None, kwargs)
    mixed, weights = _mix(self, projected, position_embeddings, attention_mask, memory, kwargs)
    return self.o_proj(mixed), weights


def layer_parts(layer: Any) -> str | None:
    if torch.compiler.is_compiling():
        return None
    attention, mlp = child(layer, "self_attn"), child(layer, "mlp")
    norms = [(child(layer, name), layers.llama_norm) for name in _NORMS]
    if reason := why_not_fused(layer, [(attention, self_attention), (mlp, layers.gated_mlp), *norms]):
        return reason
    parts = layers.linear_parts(attention, "q_proj", "k_proj", "v_proj", "o_proj") + layers.gated_parts(mlp)
    return why_not_fused(layer, parts) or ("its MLP has biases" if layers.has_biases(mlp) else None)


def layer_inputs(self: Any, /, hidden_states: Any, *args: Any, **kwargs: Any) -> str | None:
    if torch.compiler.is_compiling():
        return None
    if args:
        return "its arguments were given by position"
    if reason := _why_not_rotated(hidden_states, kwargs.get("position_embeddings")):
        return reason
    gains = [child(self, name).weight.dtype for name in _NORMS]
    is_one_half_type = {hidden_states.dtype, *gains} <= {torch.float32, matmul_dtype(hidden_states)}
    return None if is_one_half_type else "it mixes two half-precision dtypes"


def _project(attention: Any, norm: Any, x: Tensor) -> tuple[Tensor, Any]:
    """The stream, and the three projections of its norm. Stacking their weights pays only in training."""
    qkv = [(layer.weight, layer.bias) for layer, _ in layers.linear_parts(attention, "q_proj", "k_proj", "v_proj")]
    if not torch.is_grad_enabled() or len({(weight.dtype, bias is None) for weight, bias in qkv}) > 1:
        normed = layers.llama_norm(norm, x)
        return x, [F.linear(normed, *layer) for layer in qkv]
    x, projected = normed_projections(x, norm.weight, norm.variance_epsilon, qkv)
    if "q_norm" in stock_of(attention).proof.names:
        return x, projected.split_with_sizes([weight.shape[0] for weight, _ in qkv], -1)
    return x, projected


def decoder_layer(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Adds both residuals in the products' epilogues, and keeps neither norm's result for backward."""
    if torch.compiler.is_compiling():  # The compiler fuses for itself.
        return stock_of(self).core(self, hidden_states, *args, **kwargs)
    attention, mlp, first, second = [child(self, name) for name in ("self_attn", "mlp", *_NORMS)]
    x, projected = _project(attention, first, hidden_states)
    tables, mask, cache = (
        kwargs.pop("position_embeddings"),
        kwargs.pop("attention_mask", None),
        _cache(self, None, kwargs),
    )
    mixed, _ = _mix(attention, projected, tables, mask, cache, kwargs)
    out = child(attention, "o_proj")
    x = F.linear(mixed, out.weight, out.bias, residual=x)
    weights, activation = layers.gated_weights(mlp), activation_name(child(mlp, "act_fn"))
    assert activation
    return normed_gated_mlp(x, second.weight, second.variance_epsilon, weights, activation)
