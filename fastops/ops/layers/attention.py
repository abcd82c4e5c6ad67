"""Self-attention on one tensor that holds the query, key and value heads in turn. The addend is the scores' bias."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.attention import options as kernel
from fastops.ops.attention.operators import (
    bias_gradient,
    for_backward,
    packed_flash_attention_backward,
    packed_flash_attention_forward,
    sinks_gradient,
)
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import FROZEN, Layer, NoParameters, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32


class Options(NamedTuple):
    kv_heads: int
    head_size: int
    scores: kernel.Options


class Saved(NamedTuple):
    input: Tensor
    out: Tensor
    lse: Tensor
    sinks: MaybeTensor
    masks: tuple[MaybeTensor, ...] | None  # the tensors among the options, if there are any
    settings: list[Any]


class Gradients(NamedTuple):
    input: MaybeTensor
    bias: MaybeTensor
    weights: Parameters | NoParameters = NoParameters()


_NO_MASKS = (None,) * kernel.TENSOR_COUNT


def forward_with_sinks(
    qkv: Tensor, bias: MaybeTensor, weights: Parameters, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any]:
    """The weight is the sinks. A bias that needs no gradient may be left in the options."""
    (kv_heads, head_size, scores), sinks, tf32 = options, weights.weight, allows_tf32()
    if bias is not None:
        scores = scores._replace(bias=bias)
    out, lse = packed_flash_attention_forward(qkv, kv_heads, head_size, *scores, sinks, tf32)
    needs_sinks = sinks is not None and sinks.requires_grad
    if wanted is None or not (any(wanted) or needs_sinks):
        return (out, lse), None
    masks: Any = scores[: kernel.TENSOR_COUNT]
    masks = masks if any([mask is not None for mask in masks]) else None
    needs = any(wanted), wanted.addend is not None, needs_sinks
    settings = [needs, kv_heads, head_size, tf32, scores[kernel.TENSOR_COUNT :]]
    return (out, lse), Saved(qkv, out, lse, sinks, masks, settings)


def forward(
    qkv: Tensor, bias: MaybeTensor, unused: NoParameters, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any]:
    return forward_with_sinks(qkv, bias, FROZEN, options, wanted)


def backward(saved: Saved, grad: MaybeTensor, grad_lse: MaybeTensor = None) -> Gradients:
    if grad is None and grad_lse is None:
        return Gradients(None, None)
    qkv, out, lse, sinks, masks, (needs, kv_heads, head_size, tf32, constants) = saved
    needs_scores, needs_bias, needs_sinks = needs
    options: Any = (*(masks or _NO_MASKS), *constants)
    scores = for_backward(kernel.Options(*options))
    grad = torch.zeros_like(out) if grad is None else grad  # Only lse was used.
    grad_qkv = bias_sums = None
    if needs_scores:
        grad_qkv, bias_sums = packed_flash_attention_backward(
            grad, grad_lse, out, lse, needs_bias, qkv, kv_heads, head_size, *scores, sinks, tf32
        )
    grad_bias = bias_gradient(bias_sums, scores.bias)
    if sinks is None:
        return Gradients(grad_qkv, grad_bias)
    grad_sinks = sinks_gradient(grad, grad_lse, out, lse, sinks) if needs_sinks else None
    return Gradients(grad_qkv, grad_bias, Parameters(grad_sinks))


packed_flash_attention = Layer("packed_flash_attention", forward, backward, retrace=None)
packed_flash_attention_with_sinks = Layer(
    "packed_flash_attention_with_sinks", forward_with_sinks, backward, retrace=None
)
