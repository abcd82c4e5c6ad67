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
)
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Layer, NoParameters, Wanted


class Options(NamedTuple):
    kv_heads: int
    head_size: int
    scores: kernel.Options


class Saved(NamedTuple):
    input: Tensor
    out: Tensor
    lse: Tensor
    masks: tuple[MaybeTensor, ...] | None  # the tensors among the options, if there are any
    settings: list[Any]


class Gradients(NamedTuple):
    input: MaybeTensor
    bias: MaybeTensor
    weights: NoParameters = NoParameters()


_NO_MASKS = (None,) * kernel.TENSOR_COUNT


def forward(
    qkv: Tensor, bias: MaybeTensor, unused: NoParameters, options: Options, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Any]:
    """A bias that needs no gradient may be left in the options."""
    kv_heads, head_size, scores = options
    if bias is not None:
        scores = scores._replace(bias=bias)
    out, lse = packed_flash_attention_forward(qkv, kv_heads, head_size, *scores)
    if wanted is None or not any(wanted):
        return (out, lse), None
    masks: Any = scores[: kernel.TENSOR_COUNT]
    settings = [wanted.addend is not None, kv_heads, head_size, scores[kernel.TENSOR_COUNT :]]
    return (out, lse), Saved(qkv, out, lse, masks if any([mask is not None for mask in masks]) else None, settings)


def backward(saved: Saved, grad: MaybeTensor, grad_lse: MaybeTensor = None) -> Gradients:
    if grad is None and grad_lse is None:
        return Gradients(None, None)
    qkv, out, lse, masks, (needs_bias, kv_heads, head_size, constants) = saved
    options: Any = (*(masks or _NO_MASKS), *constants)
    scores = for_backward(kernel.Options(*options))
    grad = torch.zeros_like(out) if grad is None else grad  # Only lse was used.
    grad_qkv, bias_sums = packed_flash_attention_backward(
        grad, grad_lse, out, lse, needs_bias, qkv, kv_heads, head_size, *scores
    )
    return Gradients(grad_qkv, bias_gradient(bias_sums, scores.bias))


packed_flash_attention = Layer("packed_flash_attention", forward, backward, retrace=None)
