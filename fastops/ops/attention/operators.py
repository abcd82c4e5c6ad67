"""The attention kernels, for separate and for packed q, k and v, and the gradient of the first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.attention.cost import backward_flops, forward_flops, skips_keys
from fastops.ops.attention.options import EXTRAS_SCHEMA, SCHEMA, TENSOR_COUNT, Options, options_in, sinks_in
from fastops.ops.attention.plain import Attention
from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, accumulator, widen
from fastops.ops.core.registry import kernel
from fastops.ops.rows.reduce import sum_to

_INPUTS = f"Tensor q, Tensor k, Tensor v, {SCHEMA}, {EXTRAS_SCHEMA}"
_PACKED_INPUTS = f"Tensor qkv, SymInt kv_heads, SymInt head_size, {SCHEMA}, {EXTRAS_SCHEMA}"
_RESULTS = "Tensor grad, Tensor? grad_lse, Tensor out, Tensor lse"


def _empty_heads(like: Tensor, size: int, o: Options) -> Tensor:
    batch, length, heads, _ = o.in_order(like).shape
    rows = (heads, length) if o.transposed else (length, heads)
    if o.heads_first == o.transposed:
        return like.new_empty((batch, *rows, size))
    outer = torch.sym_max(rows[0], 1) * size
    return like.new_empty_strided((batch, *rows, size), (torch.sym_max(rows[1], 1) * outer, size, outer, 1))


def _in_order(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor, Options, MaybeTensor]:
    o = options_in(options)
    return o.in_order(q), o.in_order(k), o.in_order(v), o, sinks_in(options)


@kernel("attention", f"({_INPUTS}) -> (Tensor out, Tensor lse)")
def flash_attention_op(*inputs: Any) -> tuple[Tensor, Tensor]:
    q, k, v, o, sinks = _in_order(*inputs)
    plain = Attention(q, k, v, o, sinks)
    return o.in_order(plain.out()), plain.lse


@flash_attention_op.outputs
def _(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    o = options_in(options)
    batch, queries, heads, _ = o.in_order(q).shape
    return _empty_heads(q, v.shape[3], o), q.new_empty((batch, heads, queries), dtype=accumulator(q.dtype))


def _bias_sums_shape(q: Tensor, k: Tensor, o: Options) -> Sequence[int]:
    """The kernels sum over a broadcast atomically, in no fixed order."""
    return (q.shape[0], q.shape[2], q.shape[1], k.shape[1]) if o.deterministic or o.bias is None else o.bias.shape


@kernel(
    "attention",
    f"({_RESULTS}, bool needs_q, bool needs_kv, bool needs_bias, {_INPUTS})"
    " -> (Tensor? grad_q, Tensor? grad_k, Tensor? grad_v, Tensor? bias_sums)",
)
def flash_attention_backward(grad: Tensor, grad_lse: MaybeTensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    needs_bias, (q, k, v, o, sinks) = rest[4], _in_order(*rest[5:])
    *grads, grad_logits = Attention(q, k, v, o, sinks).gradients(o.in_order(grad), grad_lse)
    return *map(o.in_order, grads), grad_logits.sum_to_size(_bias_sums_shape(q, k, o)) if needs_bias else None


@flash_attention_backward.outputs
def _(*arguments: Any) -> tuple[MaybeTensor, ...]:
    (needs_q, needs_kv, needs_bias, q, k, v), o = arguments[4:10], options_in(arguments[10:])
    needs = (needs_q, needs_kv, needs_kv)
    grads = [_empty_heads(x, x.shape[3], o) if need else None for x, need in zip((q, k, v), needs, strict=True)]
    sums_shape = _bias_sums_shape(o.in_order(q), o.in_order(k), o)
    return *grads, q.new_empty(sums_shape, dtype=accumulator(q.dtype)) if needs_bias else None


def _by_head(x: Tensor, head_size: int) -> Tensor:
    return x if x.dim() == 4 else x.view(*x.shape[:2], x.shape[2] // head_size, head_size)


def _unpacked(qkv: Tensor, kv_heads: int, head_size: int, *options: Any) -> tuple[Any, ...]:
    qkv = _by_head(qkv, head_size)
    return *qkv.split_with_sizes([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2), *options


def _with_rank_of(qkv: Tensor, x: Tensor) -> Tensor:
    return x if qkv.dim() == 4 else x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


@kernel("attention", f"({_PACKED_INPUTS}) -> (Tensor out, Tensor lse)")
def packed_flash_attention_forward(qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The heads of `qkv`, and then those of the result, may be merged with the head size into one dimension."""
    out, lse = flash_attention_op.body(*_unpacked(qkv, *rest))
    return _with_rank_of(qkv, out), lse


@packed_flash_attention_forward.outputs
def _(qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, lse = flash_attention_op.allocate(*_unpacked(qkv, *rest))
    return qkv.new_empty(_with_rank_of(qkv, out).shape), lse


@kernel("attention", f"({_RESULTS}, bool needs_bias, {_PACKED_INPUTS}) -> (Tensor grad_qkv, Tensor? bias_sums)")
def packed_flash_attention_backward(grad: Tensor, grad_lse: MaybeTensor, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    needs_bias, qkv, _, head_size = rest[:4]
    *grads, bias_sums = flash_attention_backward.body(
        _by_head(grad, head_size), grad_lse, out, lse, True, True, needs_bias, *_unpacked(*rest[1:])
    )
    return _with_rank_of(qkv, torch.cat(grads, 2)), bias_sums


@packed_flash_attention_backward.outputs
def _(*arguments: Any) -> tuple[Tensor, MaybeTensor]:
    needs_bias, qkv = arguments[4:6]
    unpacked = (*arguments[:4], False, False, needs_bias, *_unpacked(*arguments[5:]))
    return qkv.new_empty(qkv.shape), flash_attention_backward.allocate(*unpacked)[3]


@kernel("attention", f"({_RESULTS}, Tensor sinks) -> Tensor")
def attention_sink_terms(grad: Tensor, grad_lse: MaybeTensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Each query's part of the gradient of its head's sink, as [batch, queries, heads]."""
    delta = (widen(grad) * widen(out)).sum(-1)
    if grad_lse is not None:
        delta = delta - grad_lse.mT
    return -(sinks - lse.mT.masked_fill(lse.mT == -math.inf, math.inf)).exp() * delta


@attention_sink_terms.outputs
def _(grad: Tensor, grad_lse: MaybeTensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    return lse.new_empty(out.shape[:3])


def _cost(flops: Any, first: int, unpack: Any = lambda *inputs: inputs) -> Cost:
    """For a kernel whose inputs start at argument `first`."""
    return Cost(
        flops=lambda *arguments: flops(*unpack(*arguments[first:])),
        skips_work=lambda *arguments: skips_keys(*unpack(*arguments[first:])),
        operand=first,
    )


flash_attention_op.cost, flash_attention_backward.cost = _cost(forward_flops, 0), _cost(backward_flops, 7)
packed_flash_attention_forward.cost = _cost(forward_flops, 0, _unpacked)
packed_flash_attention_backward.cost = _cost(backward_flops, 5, _unpacked)


def for_backward(options: Options) -> Options:
    return options._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else options


def bias_gradient(sums: MaybeTensor, bias: MaybeTensor) -> MaybeTensor:
    return None if sums is None or bias is None else sum_to(sums, bias.shape, bias.dtype)


def sinks_gradient(grad: Tensor, grad_lse: MaybeTensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    return sum_to(attention_sink_terms(grad, grad_lse, out, lse, sinks), sinks.shape, sinks.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    options = options_in(inputs[3:])
    ctx.save_for_backward(*output, *inputs[:3], sinks_in(inputs[3:]), *options[:TENSOR_COUNT])
    ctx.settings, ctx.allow_tf32 = options[TENSOR_COUNT:], inputs[4 + len(options) :]


@flash_attention_op.gradient(_save, outputs=2)
def _(ctx: Any, grad: MaybeTensor, grad_lse: MaybeTensor) -> tuple[MaybeTensor, ...]:
    needs_q, needs_k, needs_v, needs_bias = ctx.needs_input_grad[:4]
    out, lse, q, k, v, sinks, *tensors = ctx.saved_tensors
    o = for_backward(Options(*tensors, *ctx.settings))
    grad = torch.zeros_like(out) if grad is None else grad  # Only lse was used.
    grads: list[MaybeTensor] = [None] * (3 + len(o))
    if needs_q or needs_k or needs_v or needs_bias:
        *grads[:3], bias_sums = flash_attention_backward(
            grad, grad_lse, out, lse, needs_q, needs_k or needs_v, needs_bias, q, k, v, *o, sinks, *ctx.allow_tf32
        )
        grads[3] = bias_gradient(bias_sums, o.bias)
    if sinks is None or not ctx.needs_input_grad[len(grads)]:
        return tuple(grads)
    return *grads, sinks_gradient(o.in_order(grad), grad_lse, o.in_order(out), lse, sinks)
