"""FlashAttention, on [batch, length, heads, head size] tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from fastops.ops.checks import check_dtype, check_floats, check_shape, complaint, shape_error
from fastops.ops.copy import to_dtype
from fastops.ops.dtypes import accumulator, matmul_dtype, widen
from fastops.ops.layout import empty_if
from fastops.ops.registry import composite, kernel

MAX_HEAD_SIZE = 256


def _by_group(x: Tensor, kv_heads: int) -> Tensor:
    """[batch, kv_heads, heads of the group, length, head size]"""
    return widen(x).unflatten(2, (kv_heads, x.shape[2] // kv_heads)).permute(0, 2, 3, 1, 4)


def _from_groups(x: Tensor) -> Tensor:
    return x.flatten(1, 2).transpose(1, 2)


def _scores(q: Tensor, k: Tensor, causal: bool, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    queries, keys = scores.shape[-2:]
    if causal:
        hidden = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(keys - queries + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    return scores


def _probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    return torch.exp(scores - lse.masked_fill(lse == -math.inf, 0)[..., None])


@kernel("attention", "(Tensor q, Tensor k, Tensor v, bool causal, float scale) -> (Tensor out, Tensor lse)")
def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    q, k, v = (_by_group(x, k.shape[2]) for x in (q, k, v))
    scores = _scores(q, k, causal, scale)
    lse = scores.logsumexp(-1)
    return _from_groups(_probabilities(scores, lse) @ v), lse.flatten(1, 2)


@attention.outputs
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=accumulator(q.dtype))


@kernel(
    "attention",
    "(Tensor(a!)? grad_q, Tensor(b!)? grad_k, Tensor(c!)? grad_v, Tensor grad, Tensor q, Tensor k, Tensor v,"
    " Tensor out, Tensor lse, bool causal, float scale) -> ()",
)
def attention_backward_into(grad_q: Tensor | None, grad_k: Tensor | None, grad_v: Tensor | None, *saved: Any) -> None:
    grad, q, k, v, out = (_by_group(x, saved[2].shape[2]) for x in saved[:5])
    lse, causal, scale = saved[5:]
    probabilities = _probabilities(_scores(q, k, causal, scale), lse.reshape(q.shape[:-1]))
    grad_scores = probabilities * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
    if grad_q is not None:
        grad_q.copy_(_from_groups(grad_scores @ k))
    if grad_k is not None and grad_v is not None:
        grad_k.copy_((grad_scores.mT @ q).sum(2).transpose(1, 2))
        grad_v.copy_((probabilities.mT @ grad).sum(2).transpose(1, 2))


def _gradient_buffers(grad: Tensor, q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    needs_q, needs_kv = rest[-2:]
    return empty_if(needs_q, q, q.shape), empty_if(needs_kv, k, k.shape), empty_if(needs_kv, k, k.shape)


@composite(
    "(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, bool causal, float scale,"
    " bool needs_q, bool needs_kv) -> (Tensor, Tensor, Tensor)"
)
def attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    grads = _gradient_buffers(*arguments)
    attention_backward_into(*(grad if grad.dim() == 4 else None for grad in grads), *arguments[:-2])
    return grads


attention_backward.outputs(_gradient_buffers)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.options = inputs[3:]


@attention.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    needs_q, needs_k, needs_v = ctx.needs_input_grad[:3]
    return attention_backward(grad, *ctx.saved_tensors, *ctx.options, needs_q, needs_k or needs_v)


def _unpack(qkv: Tensor, kv_heads: int) -> tuple[Tensor, ...]:
    return tuple(qkv.split_with_sizes([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2))


@composite("(Tensor qkv, SymInt kv_heads, bool causal, float scale) -> (Tensor out, Tensor lse)")
def packed_attention(qkv: Tensor, kv_heads: int, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return attention(*_unpack(qkv, kv_heads), causal, scale)


@composite("(Tensor grad, Tensor qkv, Tensor out, Tensor lse, SymInt kv_heads, bool causal, float scale) -> Tensor")
def packed_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, kv_heads: int, *options: Any
) -> Tensor:
    grad_qkv = qkv.new_empty(qkv.shape)
    attention_backward_into(*_unpack(grad_qkv, kv_heads), grad, *_unpack(qkv, kv_heads), out, lse, *options)
    return grad_qkv


packed_attention.outputs(packed_attention.body)
packed_attention_backward.outputs(lambda grad, qkv, *_: qkv.new_empty(qkv.shape))


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.options = inputs[1:]


@packed_attention.gradient(_save_packed)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (packed_attention_backward(grad, *ctx.saved_tensors, *ctx.options),)


def _check_heads(op: str, name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(complaint(op, name, x, "a tensor"))
    if x.dim() != 4 or not 0 < x.shape[3] <= MAX_HEAD_SIZE:
        raise shape_error(op, name, x, f"[batch, length, heads, head size], with a head size of 1 to {MAX_HEAD_SIZE}")


def _scale_for(x: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(x.shape[3]) if scale is None else scale


def flash_attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None) -> Tensor:
    """`softmax(q k^T * scale) v` for [batch, length, heads, head size] tensors.

    `k` and `v` may have fewer heads, each serving a group of query heads, and another length. The causal mask
    is aligned bottom-right: the last query sees every key. A query that sees no key gives zeros.
    """
    op = "flash_attention"
    check_floats(op, q=q, k=k, v=v)
    dtype = matmul_dtype(q)
    for name, x in (("q", q), ("k", k), ("v", v)):
        _check_heads(op, name, x)
        check_dtype(op, name, matmul_dtype(x), dtype)
    batch, _, heads, head_size = q.shape
    if k.shape[0] != batch or k.shape[3] != head_size or k.shape[2] == 0 or heads % k.shape[2] != 0:
        raise shape_error(op, "k", k, f"[{batch}, length, a divisor of {heads}, {head_size}]")
    check_shape(op, "v", v, k.shape)
    return attention(to_dtype(q, dtype), to_dtype(k, dtype), to_dtype(v, dtype), causal, _scale_for(q, scale))[0]


def packed_flash_attention(
    qkv: Tensor, *, kv_heads: int | None = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """`flash_attention` on one tensor that holds the query, key and value heads in turn along dimension 2.

    Its gradient is written in the same packing, with no copy. `kv_heads` defaults to a third of the heads.
    """
    op = "packed_flash_attention"
    check_floats(op, qkv=qkv)
    _check_heads(op, "qkv", qkv)
    total = qkv.shape[2]
    if kv_heads is None:
        if total == 0 or total % 3 != 0:
            raise shape_error(op, "qkv", qkv, "a multiple of 3 heads, unless kv_heads is given")
        kv_heads = total // 3
    if kv_heads < 1 or total < 3 * kv_heads or total % kv_heads != 0:
        raise ValueError(complaint(op, "kv_heads", kv_heads, f"a divisor of {total}, up to a third of it"))
    return packed_attention(to_dtype(qkv, matmul_dtype(qkv)), kv_heads, causal, _scale_for(qkv, scale))[0]
