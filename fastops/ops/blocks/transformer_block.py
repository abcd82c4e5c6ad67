"""A whole pre-norm transformer block as one node of autograd, for eager training.

It runs the kernels that the block's layers would, in less than half the host's time. It also rounds all the weights in
one launch, forms the attention's two weight gradients together, and keeps no copy of what the first norm gave.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.attention.arguments import Window, flash_options
from fastops.ops.attention.operators import packed_attention, packed_attention_backward
from fastops.ops.core.copy import all_to_dtype, to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import checked_gradients
from fastops.ops.matrix.gemm import allows_tf32
from fastops.ops.matrix.projection import (
    parameter_gradients,
    project,
    project_activated,
    project_backward,
    project_gated,
)
from fastops.ops.rows.norm import normalize, normalize_backward
from fastops.ops.rows.rope import rotate


class Settings(NamedTuple):
    dtype: torch.dtype  # of the products
    centered: bool
    eps: tuple[float, float]
    heads: int
    kv_heads: int
    causal: bool
    window: Window
    rotation: tuple[Tensor, Tensor, int, bool] | None  # the operands of `rotate`
    activation: str


def _add_and_norm(update: MaybeTensor, stream: Tensor, gain: Tensor, bias: MaybeTensor, eps: float, s: Settings) -> Any:
    addends = (stream, None) if update is None else (update, stream)
    normed, summed, statistics = normalize.without_gradient(*addends, gain, bias, eps, s.centered, "torch", s.dtype)
    return normed, stream if update is None else summed, statistics


def _norm_backward(
    grads: tuple[Tensor, Tensor], kept: list[Any], needs_update: bool, y_dtype: torch.dtype | None, s: Settings
) -> Any:
    """The gradients of the stream, the update, the gain and the bias; and with `y_dtype`, the norm's result again."""
    h, statistics, gain, bias = kept
    copy_dtype = s.dtype if needs_update and s.dtype != h.dtype else None
    dtypes = (copy_dtype, gain.dtype, None if bias is None else bias.dtype)
    of_stream, copy, *rest = normalize_backward(
        *grads, h, statistics, gain, s.centered, "torch", True, *dtypes, bias, y_dtype
    )
    return of_stream, copy if copy_dtype else of_stream, *rest


class FastopsTransformerBlock(torch.autograd.Function):
    """The parameters are a weight and a bias for each of: the two norms, QKV, the attention's output, the MLP's last
    layer, and its one or two first ones. They have the stream's dtype, and all need gradients.
    """

    @staticmethod
    def forward(ctx: Any, stream: Tensor, update: MaybeTensor, s: Settings, *parameters: Any) -> tuple[Tensor, Tensor]:
        (gain1, bias1, gain2, bias2), tf32 = parameters[:4], allows_tf32()
        w_qkv, w_out, w_down, *inner = weights = all_to_dtype(parameters[4::2], s.dtype)
        b_qkv, b_out, b_down, b_up = parameters[5:12:2]
        batch, length, _ = stream.shape

        normed, h1, statistics1 = _add_and_norm(update, stream, gain1, bias1, s.eps[0], s)
        qkv = project.without_gradient(normed, w_qkv, b_qkv, None, s.dtype, tf32)[0]
        qkv = qkv.view(batch, length, s.heads + 2 * s.kv_heads, -1)
        if s.rotation:
            qkv = rotate.without_gradient(qkv, *s.rotation, False)
        scores = (batch, s.heads, length, length)
        ctx.options = flash_options("nn.SelfAttention", qkv, scores, causal=s.causal, window=s.window)
        mixed, lse = packed_attention.body(qkv, s.kv_heads, *ctx.options)
        update = project.without_gradient(mixed.flatten(2), w_out, b_out, None, s.dtype, tf32)[0]

        normed, h2, statistics2 = _add_and_norm(update, h1, gain2, bias2, s.eps[1], s)
        if len(inner) == 2:
            hidden, _, _, *slopes = project_gated(normed, *inner, s.activation, True, tf32)
        else:
            hidden, _, slope = project_activated.without_gradient(normed, *inner, b_up, s.activation, True, tf32)
            slopes = [slope, None]
        update = project.without_gradient(hidden, w_down, b_down, None, s.dtype, tf32)[0]

        norms = (h1, statistics1, gain1, bias1, h2, statistics2, gain2, bias2)
        ctx.save_for_backward(*norms, qkv, mixed, lse, normed, hidden, *slopes, *weights)
        ctx.settings = s
        return h2, update

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[MaybeTensor, ...]:
        of_stream, of_update = checked_gradients("transformer_block", grads)
        s, needs, saved, tf32 = ctx.settings, ctx.needs_input_grad, list(ctx.saved_tensors), allows_tf32()
        qkv, mixed, lse, normed, hidden, slope, second_slope, w_qkv, w_out, w_down, *inner = saved[8:]
        dtypes = (of_stream.dtype, of_stream.dtype if any(needs[8::2]) else None)

        *of_hidden, of_w_down, of_b_down = project_backward(
            to_dtype(of_update, s.dtype), hidden, w_down, *dtypes, slope, second_slope, None, tf32
        )
        of_normed, of_inner = None, []
        for weight, grad in zip(inner, of_hidden, strict=False):
            of_normed, _, *of_layer = project_backward(grad, normed, weight, *dtypes, None, None, of_normed, tf32)
            of_inner += of_layer
        del of_hidden, grad
        assert of_normed is not None
        of_stream, of_update, *of_norm2, _ = _norm_backward((of_normed, of_stream), saved[4:8], True, None, s)

        of_mixed = project_backward(of_update, None, w_out, None, None, None, None, None, tf32)[0].view(mixed.shape)
        of_qkv = packed_attention_backward.body(False, of_mixed, None, mixed, lse, qkv, s.kv_heads, *ctx.options)[0]
        if s.rotation:
            of_qkv = rotate.without_gradient(of_qkv, *s.rotation, True)
        of_qkv = of_qkv.flatten(2)
        of_normed = project_backward(of_qkv, None, w_qkv, None, None, None, None, None, tf32)[0]
        *of_inputs, of_gain1, of_bias1, normed = _norm_backward((of_normed, of_stream), saved[:4], needs[1], s.dtype, s)
        of_attention = parameter_gradients(of_qkv, normed, of_update, mixed.flatten(2), *dtypes, tf32)

        results = (*of_inputs, None, of_gain1, of_bias1, *of_norm2, *of_attention, of_w_down, of_b_down, *of_inner)
        return tuple([result if needed else None for result, needed in zip(results, needs, strict=True)])
