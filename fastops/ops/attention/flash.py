"""FlashAttention, on [batch, length, heads, head size] tensors."""

from typing import Any

from torch import Tensor

from fastops.ops.attention.arguments import Window, as_sinks, flash_options, operands
from fastops.ops.attention.operators import flash_attention_op
from fastops.ops.attention.options import Options
from fastops.ops.core.checks import complaint, shape_error
from fastops.ops.core.copy import merge_dims
from fastops.ops.core.layer import NoParameters, Parameters
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.layers import attention as layer


def _check_rank(op: str, name: str, x: Tensor) -> None:
    if x.dim() != 4:
        raise shape_error(op, name, x, "[batch, length, heads, head size]")


def as_one_row(x: Tensor) -> Tensor:
    return x if x.shape[0] == 1 else merge_dims(x, 0, 2)[None]


def _results(out: Tensor, lse: Tensor, like: Tensor, return_lse: bool) -> Any:
    batch, length = like.shape[:2]
    if out.shape[0] != batch:
        out, lse = out.view(batch, length, *out.shape[2:]), lse.view(lse.shape[1], batch, length).transpose(0, 1)
    return (out, lse) if return_lse else out


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    attn_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`softmax(q k^T * scale) v` for [batch, length, heads, head size] tensors.

    `k` and `v` may have another length, and fewer heads, each serving a group of query heads. The last query of a
    sequence is aligned with its last key. A query that sees no key gives zeros.

    Args:
        window: how many keys a query sees, its own included, on each side; or (before, after), its own excluded.
        softcap: scaled scores become `softcap * tanh(scores / softcap)`.
        sinks: [heads], a logit that joins every softmax of its head, as it is, and has no value.
        attn_mask: broadcasts to [batch, heads, queries, keys]. True lets a query see a key, and a float is added.
        key_mask: [batch, keys], and False for padding.
        key_lengths: [batch], how many keys each row has, as in a cache. The rest are never read.
        cu_seqlens: the boundaries of packed sequences, from 0 on, counting through all rows of the batch.
        cu_seqlens_k: the same for keys, if they differ.
        deterministic: makes the gradients repeat bit for bit, as `torch.use_deterministic_algorithms` also does.
        return_lse: also returns each query's log-sum-exp, as [batch, heads, queries].
    """
    op = "flash_attention"
    q, k, v = operands(op, q=q, k=k, v=v)
    _check_rank(op, "q", q)
    batch, queries, heads, size = q.shape
    if k.dim() != 4 or k.shape[0] != batch or k.shape[3] != size or k.shape[2] == 0 or heads % k.shape[2] != 0:
        raise shape_error(op, "k", k, f"[{batch}, length, a divisor of {heads}, {size}]")
    if v.shape[:-1] != k.shape[:-1]:
        raise shape_error(op, "v", v, f"[{batch}, {k.shape[1]}, {k.shape[2]}, head size]")
    options = flash_options(
        op,
        q,
        q.dtype,
        (batch, heads, queries, k.shape[1]),
        size,
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        dropout_p=dropout_p,
        attn_mask=attn_mask,
        key_mask=key_mask,
        key_lengths=key_lengths,
        cu_seqlens=cu_seqlens,
        cu_seqlens_k=cu_seqlens_k,
        deterministic=deterministic,
    )
    inputs = (q, k, v) if cu_seqlens is None else (as_one_row(q), as_one_row(k), as_one_row(v))
    out, lse = flash_attention_op(*inputs, *options, as_sinks(op, sinks, q, heads), allows_tf32())
    return _results(out, lse, q, return_lse)


def packed_flash_attention(
    qkv: Tensor, *, kv_heads: int | None = None, sinks: Tensor | None = None, return_lse: bool = False, **options: Any
) -> Any:
    """`flash_attention`, with its options, on one tensor that holds the query, key and value heads in turn.

    Its gradient is written in the same packing, with no copy. `kv_heads` defaults to a third of the heads.
    """
    op = "packed_flash_attention"
    (qkv,) = operands(op, qkv=qkv)
    _check_rank(op, "qkv", qkv)
    batch, length, total, size = qkv.shape
    if kv_heads is None:
        if total == 0 or total % 3 != 0:
            raise shape_error(op, "qkv", qkv, "a multiple of 3 heads, unless kv_heads is given")
        kv_heads = total // 3
    if kv_heads < 1 or total < 3 * kv_heads or total % kv_heads != 0:
        raise ValueError(complaint(op, "kv_heads", kv_heads, f"a divisor of {total}, up to a third of it"))
    checked = flash_options(op, qkv, qkv.dtype, (batch, total - 2 * kv_heads, length, length), size, **options)
    rows = qkv if checked.query_starts is None else as_one_row(qkv)
    settings = layer.Options(kv_heads, size, Options(None, *checked[1:]))
    if sinks is None:
        out, lse = layer.packed_flash_attention(rows, checked.bias, NoParameters(), settings)
    else:
        weights = Parameters(as_sinks(op, sinks, qkv, total - 2 * kv_heads))
        out, lse = layer.packed_flash_attention_with_sinks(rows, checked.bias, weights, settings)
    return _results(out, lse, qkv, return_lse)
