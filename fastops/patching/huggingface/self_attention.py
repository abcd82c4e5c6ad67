"""Forwards for rotary embeddings and self-attention modules, by the forms that were read of them."""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops.nn.fusable import Part, is_bare, is_plain, may_fuse, why_not_fused
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.gradients import adds_own_gradients
from fastops.ops.core.layer import node_for
from fastops.ops.core.torch_internals import has_global_hooks
from fastops.ops.layers.linear_rope import Rope, linear_rope
from fastops.ops.layers.projections import projections
from fastops.ops.layers.stacked_linear import stacked_linear
from fastops.ops.rows.rope import checked_tables
from fastops.patching.gate import stock_of
from fastops.patching.huggingface import layers
from fastops.patching.huggingface.attention import attention_function
from fastops.patching.huggingface.internals import CACHES, MASK, NAMES, PASSED_DOWN, TABLES, attention_name
from fastops.patching.huggingface.linears import child, linear, linear_parts, product_dtype, weights_of
from fastops.patching.huggingface.reading.attention import (
    JOINED,
    SPLIT,
    Attention,
    attention_form,
    from_layout,
    in_layout,
    split_heads,
)
from fastops.patching.huggingface.reading.rotary import Halves, Neighbours, each_angle_once, rotary_form

_READ_WITH = frozenset({*PASSED_DOWN, *CACHES, MASK, TABLES})


def rotary_tables(self: Any, *args: Any, **kwargs: Any) -> Any:
    return rotary_form(self)(*stock_of(self).core(self, *args, **kwargs))


def bound(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The input, and the other arguments by name."""
    first, *_ = defaults = stock_of(module).defaults
    arguments = {**dict(zip(defaults, args, strict=False)), **kwargs}
    return arguments.pop(first, None), arguments


def why_not_as_read(module: Any, form: Attention, x: Any, arguments: dict[str, Any]) -> str | None:
    """For a call of the attention, or of its layer."""
    for name, value in arguments.items():
        if value is not None and name not in _READ_WITH and value is not stock_of(module).defaults.get(name):
            return f"it was given {name}"
    if not (is_plain(x) and x.dim() == 3):
        return "its input is not a plain [batch, length, width]"
    if form.cache and hasattr(arguments.get(form.cache), "cross_attention_cache"):
        return "its cache is that of an encoder and a decoder"
    tables, rotation = arguments.get(TABLES), form.rotation
    if rotation is None:
        return "it was given no RoPE tables" if tables is None and TABLES in stock_of(module).defaults else None
    if type(tables) is not (Halves if rotation.tables is Halves else Neighbours) or not is_plain(tables.cos):
        return "its RoPE tables are not those of a stock rotary embedding"
    if tables.cos.dim() != 3 or tables.cos.shape[2] != rotation.width:
        return "its RoPE tables have another shape than its settings say"
    is_trained = torch.is_grad_enabled() and (tables.cos.requires_grad or tables.sin.requires_grad)
    return "its RoPE tables are being trained" if is_trained else None


def attention_inputs(self: Any, /, *args: Any, **kwargs: Any) -> str | None:
    return why_not_as_read(self, attention_form(self), *bound(self, args, kwargs))


def attention_parts(attention: Any) -> str | None:
    if "_kernel_funcs" in attention.__dict__ and has_global_hooks():  # The `kernels` package makes RoPE a module.
        return "a global hook is to see its RoPE"
    idle = attention_form(attention).idle
    return why_not_fused(attention, layers.idle_parts(attention, idle)) if idle else None


def attention_linears(attention: Any, form: Attention) -> list[Part]:
    return linear_parts(attention, *form.projections, form.out)


def _tables(form: Any, arguments: dict[str, Any]) -> list[Tensor]:
    return [each_angle_once(form.rotation.tables, table) for table in arguments[TABLES]]


def epilogue_rope(form: Attention, arguments: dict[str, Any], x: Tensor, dtype: torch.dtype) -> Rope:
    """For stacked heads. It has no tables if norms come first, or if a pass of its own is quicker."""
    rotation, size = form.rotation, form.head_size
    if rotation is None or form.norms or form.is_by_head or size & (size - 1):
        return Rope()
    if rotation.width not in (64, 128) and not rotation.width == size < 64:
        return Rope()
    cos, sin = _tables(form, arguments)
    cos, sin = checked_tables(cos, sin, (*x.shape[:2], 0, size), dtype)
    return Rope(cos, sin, form.heads + form.kv_heads, size, rotation.interleaved)


def may_stack(weights: list[Any]) -> bool:
    """Stacking the weights pays only in training."""
    kinds = [(layer.weight.dtype, None if layer.bias is None else layer.bias.dtype) for layer in weights]
    return len(weights) == 3 and torch.is_grad_enabled() and kinds[0] == kinds[1] == kinds[2]


def _normed(attention: Any, name: str, layout: str, heads: Tensor) -> Tensor:
    norm = child(attention, name)
    if layout != JOINED and is_bare(*layers.norm_part(norm)) and len(getattr(norm, "normalized_shape", "1")) == 1:
        layout = SPLIT  # A norm of each head alone cannot tell their order, and this one needs no copy.
    return from_layout(norm(in_layout(heads, layout)), layout, heads.shape[3])


def finish_heads(attention: Any, form: Attention, projected: Any, arguments: dict[str, Any], is_rotated: bool) -> Any:
    """From the projections' results to queries, keys and values, apart or in one tensor."""
    rotation = None if is_rotated else form.rotation
    if len(projected) == 1 and not (form.norms or form.is_by_head):
        packed = projected[0].unflatten(2, (-1, form.head_size))
        if rotation is None:
            return packed
        tables, heads = _tables(form, arguments), form.heads + form.kv_heads
        return F.rope(packed, tables[0], tables[1], interleaved=rotation.interleaved, heads=heads)
    *turned, v = split_heads(projected, form)
    if form.norms:
        turned = [_normed(attention, *norm, x) for norm, x in zip(form.norms, turned, strict=True)]
    if rotation:
        cos, sin = _tables(form, arguments)
        turned = [F.rope(x, cos, sin, interleaved=rotation.interleaved) for x in turned]
    return [*turned, v]


def project(
    attention: Any, form: Attention, x: Tensor, weights: list[Any], arguments: dict[str, Any]
) -> tuple[Tensor, Any]:
    """`x` or an alias of it for the residual, and its heads."""
    dtype = product_dtype(x, *weights)
    rope, adds = epilogue_rope(form, arguments, x, dtype), adds_own_gradients()
    if len(weights) == 3 and form.norms and adds:
        cast = to_dtype(x, dtype)
        *projected, alias = node_for(projections, *weights)(cast, None, tuple(weights), None)
        x = alias if cast is x else x
    elif may_stack(weights) and adds:
        projected = [node_for(stacked_linear, *weights)(x, None, tuple(weights), rope, dtype)]
    else:
        cast, counts = to_dtype(x, dtype), [rope.heads] if len(weights) == 1 else [form.heads, form.kv_heads, 0]
        ropes = [Rope(rope.cos, rope.sin, count, *rope[3:]) if count else Rope() for count in counts]
        projected = [
            node_for(linear_rope, each)(cast, None, each, turn) for each, turn in zip(weights, ropes, strict=True)
        ]
    return x, finish_heads(attention, form, projected, arguments, rope.cos is not None)


def mix(attention: Any, form: Attention, heads: Any, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """From the heads to the input of the last projection, by whichever attention the config names."""
    implementation, cache = attention_name(attention.config), arguments.get(form.cache or "")
    options = {name: value for name, value in arguments.items() if name in form.forwarded} | form.options
    for option, name in form.parameters.items():
        options[option] = getattr(attention, name)
    if isinstance(heads, Tensor):
        if cache is None and implementation in NAMES:
            options["qkv"] = heads
        heads = heads.split_with_sizes([form.heads, form.kv_heads, form.kv_heads], 2)
    q, k, v = [x.transpose(1, 2) for x in heads]
    if cache is not None and form.cache_gets is None:
        k, v = cache.update(k, v, attention.layer_idx)
    elif cache is not None:
        given = {name: value for name, value in arguments.items() if name in (form.cache_gets or ())}
        k, v = cache.update(k, v, attention.layer_idx, kwargs=given)
    mixed, weights = attention_function(attention, implementation)(attention, q, k, v, arguments.get(MASK), **options)
    return mixed.flatten(2), weights


def self_attention(self: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    form, (x, arguments) = attention_form(self), bound(self, args, kwargs)
    is_fused = may_fuse(self, attention_linears(self, form))
    if is_fused:
        _, heads = project(self, form, x, [weights_of(child(self, name)) for name in form.projections], arguments)
    else:
        heads = finish_heads(self, form, [child(self, name)(x) for name in form.projections], arguments, False)
    y, weights = mix(self, form, heads, arguments)
    if form.out:
        y = linear(y, weights_of(child(self, form.out))) if is_fused else child(self, form.out)(y)
    return layers.call_in_turn(self, form.after, y), weights
