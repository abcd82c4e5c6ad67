"""torch's scaled_dot_product_attention: its layout, its broadcasting and its causal rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.attention.arguments import as_bias, operand_dtype, scale_for, seed_for
from fastops.ops.attention.operators import flash_attention_op
from fastops.ops.attention.options import UNLIMITED, Options
from fastops.ops.core.checks import broadcast_shape, shape_error
from fastops.ops.core.copy import merge_dims, to_dtype
from fastops.ops.core.memo import by_signature
from fastops.ops.core.torch_internals import allows_tf32

_OP = "scaled_dot_product_attention"


def _with_one_batch_dim(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    shape = (*batch, heads, *x.shape[-2:])
    x = x if x.shape == shape else x.expand(shape)
    if not batch:
        return x[None]
    return merge_dims(x, 0, len(batch)) if x.is_floating_point() else x.flatten(0, len(batch) - 1)


def _heads_of(x: Tensor) -> int:
    return x.shape[-3] if x.dim() > 2 else 1


@by_signature
def _check(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Any, ...]:
    """The last two results are the output's sizes before the length, and whether nothing has to be broadcast."""
    dtype = operand_dtype(_OP, query=query, key=key, value=value)
    if key.shape[-1] != query.shape[-1]:
        raise shape_error(_OP, "key", key, f"a head size of {query.shape[-1]}, like the query's")
    if value.shape[-2] != key.shape[-2]:
        raise shape_error(_OP, "value", value, f"a length of {key.shape[-2]}, like the key's")
    kv_shape = broadcast_shape(_OP, "the batch and heads of value", value.shape[:-2], key.shape[:-2])
    heads, kv_heads = _heads_of(query), kv_shape[-1] if kv_shape else 1
    if heads == 1:
        heads = kv_heads
    if kv_heads not in (1, heads) and not (enable_gqa and kv_heads > 0 and heads % kv_heads == 0):
        raise shape_error(_OP, "key", key, f"{heads} heads, or with enable_gqa a divisor of that")
    batch = broadcast_shape(_OP, "the batch of key and value", kv_shape[:-1], query.shape[:-3])
    leading = [*batch, heads] if query.dim() > 2 or kv_shape else []
    counts = ((query, heads), (key, kv_heads), (value, kv_heads))
    is_usual = len(batch) == 1 and all([x.dim() == 4 and x.shape[:2] == (batch[0], count) for x, count in counts])
    return dtype, batch, heads, kv_heads, leading, is_usual


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention on [..., heads, length, head size]. With `is_causal`, the first query sees only the first key."""
    dtype, batch, heads, kv_heads, leading, is_usual = _check(query, key, value, enable_gqa)
    q, k, v = to_dtype(query, dtype), to_dtype(key, dtype), to_dtype(value, dtype)
    if not is_usual:
        q, k, v = [_with_one_batch_dim(x, batch, count) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))]
    bias: Tensor | None = None
    key_mask = None
    if attn_mask is not None:
        bias = as_bias(_OP, attn_mask, q, dtype, (*leading, q.shape[2], k.shape[2]))
        is_shared = all([size == 1 for size in bias.shape[:-3]])
        bias = _with_one_batch_dim(bias, [1] * len(batch) if is_shared else batch, _heads_of(bias))
        if bias.dtype == torch.bool and bias.shape[1] == 1 and bias.shape[2] == 1:  # padding, which every path takes
            key_mask = bias[:, 0, 0].expand(q.shape[0], k.shape[2])
            bias = None
    options = Options(
        bias,
        key_mask,
        seed=seed_for(_OP, dropout_p, q.device),
        after=0 if is_causal else UNLIMITED,
        from_top=True,
        # As in torch, the result is laid out like the query.
        heads_first=len(batch) != 1 or bool(q.stride(1) > q.stride(2)),
        scale=scale_for(q.shape[3], scale),
        dropout=dropout_p,
        transposed=True,
    )
    out = flash_attention_op(q, k, v, *options, None, allows_tf32())[0]
    return out if len(batch) == 1 else out.view(*leading, *out.shape[2:])
