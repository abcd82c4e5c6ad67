"""The registered attention ops and their gradients, for separate and for packed q, k and v."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.attention.cost import backward_flops, forward_flops, skips_keys
from fastops.ops.attention.options import SCHEMA, TENSOR_COUNT, Options
from fastops.ops.attention.plain import Attention
from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import accumulator
from fastops.ops.core.layout import empty_if
from fastops.ops.core.registry import composite, kernel
from fastops.ops.rows.reduce import sum_to

_INPUTS = f"Tensor q, Tensor k, Tensor v, {SCHEMA}"
_PACKED_INPUTS = f"Tensor qkv, SymInt kv_heads, {SCHEMA}"
_RESULTS = "Tensor grad, Tensor? grad_lse, Tensor out, Tensor lse"


def _empty_heads(like: Tensor, shape: Sequence[int], heads_first: bool) -> Tensor:
    if not heads_first:
        return like.new_empty(shape)
    head_stride = torch.sym_max(shape[1], 1) * shape[3]
    return like.new_empty_strided(shape, (torch.sym_max(shape[2], 1) * head_stride, shape[3], head_stride, 1))


@kernel("attention", f"({_INPUTS}) -> (Tensor out, Tensor lse)")
def attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    plain = Attention(q, k, v, Options(*options))
    return plain.out(), plain.lse


@attention.outputs
def _(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    out = _empty_heads(q, (batch, queries, heads, v.shape[3]), Options(*options).heads_first)
    return out, q.new_empty((batch, heads, queries), dtype=accumulator(q.dtype))


@kernel(
    "attention",
    f"(Tensor(a!)? grad_q, Tensor(b!)? grad_k, Tensor(c!)? grad_v, Tensor(d!)? grad_bias, {_RESULTS}, {_INPUTS}) -> ()",
)
def attention_backward_into(*arguments: Any) -> None:
    grad, grad_lse, _, _, q, k, v, *options = arguments[4:]
    results = Attention(q, k, v, Options(*options)).gradients(grad, grad_lse)
    for buffer, result in zip(arguments[:4], results, strict=True):
        if buffer is not None:
            buffer.copy_(result.sum_to_size(buffer.shape))


attention.cost = Cost(flops=forward_flops, skips_work=skips_keys)
attention_backward_into.cost = Cost(
    flops=lambda *arguments: backward_flops(*arguments[8:]),
    skips_work=lambda *arguments: skips_keys(*arguments[8:]),
    operand=8,
)


def _fill_gradients(
    buffers: Sequence[Tensor | None], needs_bias: bool, results: Sequence[Any], qkv: Sequence[Tensor], o: Options
) -> Tensor:
    """Returns the bias's gradient."""
    q, k, _ = qkv
    if torch.are_deterministic_algorithms_enabled():
        o = o._replace(deterministic=True)
    if not needs_bias or o.bias is None:
        attention_backward_into(*buffers, None, *results, *qkv, *o)
        return q.new_empty(0)
    # The kernels sum over a broadcast atomically, in no fixed order.
    shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1]) if o.deterministic else o.bias.shape
    sums = q.new_empty(shape, dtype=accumulator(q.dtype))
    attention_backward_into(*buffers, sums, *results, *qkv, *o)
    return sum_to(sums, o.bias.shape, o.bias.dtype)


def _bias_gradient_like(needed: bool, like: Tensor, bias: Tensor | None) -> Tensor:
    return bias.new_empty(bias.shape) if needed and bias is not None else like.new_empty(0)


def _gradient_buffers(needs_q: bool, needs_kv: bool, qkv: Sequence[Tensor], o: Options) -> list[Tensor | None]:
    needs = (needs_q, needs_kv, needs_kv)
    return [_empty_heads(x, x.shape, o.heads_first) if need else None for x, need in zip(qkv, needs, strict=True)]


def _or_empty(buffers: Sequence[Tensor | None], like: Tensor) -> list[Tensor]:
    return [empty_if(False, like, ()) if buffer is None else buffer for buffer in buffers]


@composite(f"(bool needs_q, bool needs_kv, bool needs_bias, {_RESULTS}, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)")
def attention_backward(needs_q: bool, needs_kv: bool, needs_bias: bool, *rest: Any) -> tuple[Tensor, ...]:
    results, qkv, options = rest[:4], rest[4:7], Options(*rest[7:])
    buffers = _gradient_buffers(needs_q, needs_kv, qkv, options)
    return *_or_empty(buffers, qkv[0]), _fill_gradients(buffers, needs_bias, results, qkv, options)


@attention_backward.outputs
def _(needs_q: bool, needs_kv: bool, needs_bias: bool, *rest: Any) -> tuple[Tensor, ...]:
    qkv, options = rest[4:7], Options(*rest[7:])
    buffers = _or_empty(_gradient_buffers(needs_q, needs_kv, qkv, options), qkv[0])
    return *buffers, _bias_gradient_like(needs_bias, qkv[0], options.bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[: 3 + TENSOR_COUNT])
    ctx.settings = inputs[3 + TENSOR_COUNT :]


def _or_zeros(grad: Tensor | None, out: Tensor) -> Tensor:
    """There is no gradient for `out` if only lse was used."""
    return torch.zeros_like(out) if grad is None else grad


@attention.gradient(_save, outputs=2)
def _(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
    needs_q, needs_k, needs_v, needs_bias = ctx.needs_input_grad[:4]
    saved = ctx.saved_tensors
    return attention_backward(
        needs_q, needs_k or needs_v, needs_bias, _or_zeros(grad, saved[0]), grad_lse, *saved, *ctx.settings
    )


def _unpack(qkv: Tensor, kv_heads: int) -> tuple[Tensor, ...]:
    return tuple(qkv.split_with_sizes([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2))


@composite(f"({_PACKED_INPUTS}) -> (Tensor out, Tensor lse)")
def packed_attention(qkv: Tensor, kv_heads: int, *options: Any) -> tuple[Tensor, Tensor]:
    return attention(*_unpack(qkv, kv_heads), *options)


@composite(f"(bool needs_bias, {_RESULTS}, {_PACKED_INPUTS}) -> (Tensor, Tensor)")
def packed_attention_backward(needs_bias: bool, *rest: Any) -> tuple[Tensor, Tensor]:
    results, (qkv, kv_heads), options = rest[:4], rest[4:6], Options(*rest[6:])
    grad_qkv = qkv.new_empty(qkv.shape)
    return grad_qkv, _fill_gradients(_unpack(grad_qkv, kv_heads), needs_bias, results, _unpack(qkv, kv_heads), options)


packed_attention.outputs(packed_attention.body)


@packed_attention_backward.outputs
def _(needs_bias: bool, *rest: Any) -> tuple[Tensor, Tensor]:
    qkv, _, bias = rest[4:7]
    return qkv.new_empty(qkv.shape), _bias_gradient_like(needs_bias, qkv, bias)


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, inputs[0], *inputs[2 : 2 + TENSOR_COUNT])
    ctx.kv_heads, ctx.settings = inputs[1], inputs[2 + TENSOR_COUNT :]


@packed_attention.gradient(_save_packed, outputs=2)
def _(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, qkv, *tensors = ctx.saved_tensors
    grad_qkv, grad_bias = packed_attention_backward(
        ctx.needs_input_grad[2], _or_zeros(grad, out), grad_lse, out, lse, qkv, ctx.kv_heads, *tensors, *ctx.settings
    )
    return grad_qkv, None, grad_bias
