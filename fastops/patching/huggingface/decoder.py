"""Forwards for the rotary tables, the attention module and the decoder layer of the architectures with RoPE.

The architectures differ a little, and a module's proven code says how, by the names that it mentions.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops import functional as F
from fastops.nn.fusable import is_plain, parameters_of, why_not_fused
from fastops.ops.blocks import normed_mlp, normed_qkv
from fastops.ops.core.checks import check_floats, check_layer, check_mixable, check_shape
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.gradients import adds_own_gradients
from fastops.ops.core.layer import Parameters
from fastops.ops.core.memo import by_signature
from fastops.ops.core.torch_internals import has_global_hooks
from fastops.ops.layers import norm as norm_layer
from fastops.ops.layers.linear_rope import Rope, linear_rope
from fastops.ops.rows.rope import checked_tables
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


def _halves(tables: Tables) -> list[Tensor]:
    return [table[..., : table.shape[-1] // 2] for table in tables]


def _rotated(module: Any, projected: Any, tables: Tables) -> list[Tensor]:
    q, k, v = [x.unflatten(-1, (-1, module.head_dim)) for x in projected]
    if "q_norm" in stock_of(module).proof.names:
        q, k = module.q_norm(q), module.k_norm(k)
    cos, sin = _halves(tables)
    return [F.rope(q, cos, sin), F.rope(k, cos, sin), v]


def _mix(module: Any, heads: Any, mask: Any, cache: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """From the rotated heads, apart or in one tensor, to the input of the last projection, by whichever attention the
    config names.
    """
    names, implementation = stock_of(module).proof.names, module.config._attn_implementation
    options = {"dropout": module.attention_dropout if module.training else 0.0, "scaling": module.scaling}
    if isinstance(heads, Tensor):
        if cache is None and implementation in NAMES:
            options["qkv"] = heads
        kv_heads = child(module, "k_proj").weight.shape[0] // module.head_dim
        heads = heads.split_with_sizes([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    q, k, v = heads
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
    mixed, weights = _mix(self, _rotated(self, projected, position_embeddings), attention_mask, memory, kwargs)
    return self.o_proj(mixed), weights


def layer_parts(layer: Any) -> str | None:
    attention, mlp = child(layer, "self_attn"), child(layer, "mlp")
    norms = [(child(layer, name), layers.llama_norm) for name in _NORMS]
    if reason := why_not_fused(layer, [(attention, self_attention), (mlp, layers.gated_mlp), *norms]):
        return reason
    parts = layers.linear_parts(attention, "q_proj", "k_proj", "v_proj", "o_proj") + layers.gated_parts(mlp)
    return why_not_fused(layer, parts)


def layer_inputs(self: Any, /, hidden_states: Any, *args: Any, **kwargs: Any) -> str | None:
    if args:
        return "its arguments were given by position"
    if reason := _why_not_rotated(hidden_states, kwargs.get("position_embeddings")):
        return reason
    norms = [child(self, name).weight.dtype for name in _NORMS]
    is_one_half_type = {hidden_states.dtype, *norms} <= {torch.float32, matmul_dtype(hidden_states)}
    return None if is_one_half_type else "it mixes two half-precision dtypes"


@by_signature
def _product_dtype(x: Tensor, norm_weight: Tensor, *parameters: Any) -> torch.dtype:
    """Checks a norm, and the weights and biases of the layers that read it."""
    op = "rms_norm"
    check_floats(op, 2, input=x, weight=norm_weight)
    check_shape(op, "weight", norm_weight, x.shape[-1:])
    check_mixable(op, "the dtype of weight", norm_weight.dtype, x.dtype)
    dtype = matmul_dtype(x if x.dtype == torch.float32 else norm_weight)
    check_mixable(op, "the dtype of input", x.dtype, dtype)
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        check_floats("linear", 2, input=x, weight=weight, bias=bias)
        check_layer("linear", ("weight", "bias"), weight, bias, x.shape[-1], dtype)
    return dtype


def _norm(norm: Any, x: Tensor, readers: list[Parameters]) -> tuple[Parameters, norm_layer.Options]:
    weight: Any = parameters_of(norm).weight
    dtype = _product_dtype(x, weight, *[tensor for pair in readers for tensor in pair])
    return Parameters(weight), norm_layer.Options(False, norm.variance_epsilon, "llama", dtype)


def _heads(attention: Any, norm: Any, x: Tensor, tables: Tables) -> tuple[Tensor, Any]:
    """The stream, and the queries, keys and values of its norm. RoPE is in the epilogue, unless norms precede it."""
    qkv: list[Any] = layers.parameters_in(layers.linear_parts(attention, "q_proj", "k_proj", "v_proj"))
    norm_parameters, norm_options = _norm(norm, x, qkv)
    size, rows, rope = attention.head_dim, [layer.weight.shape[0] for layer in qkv], Rope()
    if "q_norm" not in stock_of(attention).proof.names:
        cos, sin = _halves(tables)
        cos, sin = checked_tables(cos, sin, (*x.shape[:2], 0, size), norm_options.dtype)
        rope = Rope(cos, sin, (rows[0] + rows[1]) // size, size, False)

    kinds = [(weight.dtype, None if bias is None else bias.dtype) for weight, bias in qkv]
    if torch.is_grad_enabled() and kinds[0] == kinds[1] == kinds[2]:  # Stacking the weights pays only in training.
        options = normed_qkv.Options(norm_options, rope, adds_own_gradients())
        packed, *alias = normed_qkv.normed_qkv(x, None, normed_qkv.Weights(norm_parameters, *qkv), options)
        x = alias[0] if alias else x
        if rope.cos is not None:
            return x, packed.unflatten(-1, (-1, size))
        return x, _rotated(attention, packed.split_with_sizes(rows, -1), tables)

    (normed,) = norm_layer.rms_norm(x, None, norm_parameters, norm_options)
    ropes = [Rope(rope.cos, rope.sin, count // size, size, False) for count in rows[:2]] + [Rope()]
    projected = [linear_rope(normed, None, layer, each) for layer, each in zip(qkv, ropes, strict=True)]
    if rope.cos is not None:
        return x, [each.unflatten(-1, (-1, size)) for each in projected]
    return x, _rotated(attention, projected, tables)


def _feed_forward(mlp: Any, norm: Any, x: Tensor) -> Tensor:
    gate, up, down = layers.parameters_in(layers.gated_parts(mlp))
    norm_parameters, norm_options = _norm(norm, x, [gate, up])
    check_shape("gated_mlp", "w_up", up.weight, gate.weight.shape)
    check_layer("gated_mlp", ("w_down", "b_down"), down.weight, down.bias, gate.weight.shape[0], norm_options.dtype)
    activation = activation_name(child(mlp, "act_fn"))
    assert activation
    weights = normed_mlp.Weights(norm_parameters, gate, up, down)
    return normed_mlp.normed_mlp(x, None, weights, normed_mlp.Options(norm_options, activation))


def decoder_layer(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Adds both residuals in the products' epilogues, and keeps neither norm's result for backward."""
    attention, mlp, first, second = [child(self, name) for name in ("self_attn", "mlp", *_NORMS)]
    x, heads = _heads(attention, first, hidden_states, kwargs.pop("position_embeddings"))
    mask, cache = kwargs.pop("attention_mask", None), _cache(self, None, kwargs)
    mixed, _ = _mix(attention, heads, mask, cache, kwargs)
    (out,) = layers.parameters_in(layers.linear_parts(attention, "o_proj"))
    x = F.linear(mixed, out.weight, out.bias, residual=x)
    return _feed_forward(mlp, second, x)
