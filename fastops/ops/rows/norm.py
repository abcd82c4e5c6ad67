"""LayerNorm and RMSNorm, with an optional residual added first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_floats, check_mixable, check_shape, complaint, shape_error
from fastops.ops.core.copy import merge_dims, to_dtype
from fastops.ops.core.dtypes import accumulator, result_dtype, widen
from fastops.ops.core.layout import empty_if, optional_output
from fastops.ops.core.registry import kernel


def _gain(weight: Tensor | None, casting: str) -> Tensor | int:
    return 1 if weight is None else widen(weight) + 1 if casting == "gemma" else weight


def _with_parameters(
    normed: Tensor, weight: Tensor | None, bias: Tensor | None, casting: str, dtype: torch.dtype
) -> Tensor:
    rounded = widen(normed.to(dtype)) if casting == "llama" else normed
    return rounded * _gain(weight, casting) + (0 if bias is None else bias)


@kernel(
    "norm",
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centered, str casting,"
    " ScalarType dtype) -> (Tensor y, Tensor summed, Tensor statistics)",
)
def normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    casting: str,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    summed = x if residual is None else x + residual
    h = widen(summed)
    mean = h.mean(-1, keepdim=True) if centered else h.new_zeros((*h.shape[:-1], 1))
    if centered:  # A nearly constant row would magnify the rounding error of the sum.
        mean = mean + (h - mean).mean(-1, keepdim=True)
    scale = torch.rsqrt((h - mean).square().mean(-1, keepdim=True) + eps)
    y = _with_parameters((h - mean) * scale, weight, bias, casting, summed.dtype)

    return y, h, torch.cat([mean, scale], -1).view(-1, 2)


@normalize.outputs
def _(x: Tensor, residual: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    summed_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return (
        x.new_empty(x.shape, dtype=options[-1]),
        empty_if(residual is not None, x, x.shape, summed_dtype),
        x.new_empty((math.prod(x.shape[:-1]), 2), dtype=accumulator(x.dtype)),
    )


@kernel(
    "norm",
    "(Tensor grad_y, Tensor? grad_summed, Tensor h, Tensor statistics, Tensor? weight, bool centered, str casting,"
    " bool needs_input, ScalarType? copy_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype, Tensor? bias,"
    " ScalarType? y_dtype) -> (Tensor grad_h, Tensor grad_h_copy, Tensor grad_weight, Tensor grad_bias, Tensor y)",
)
def normalize_backward(
    grad_y: Tensor,
    grad_summed: Tensor | None,
    h: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    centered: bool,
    casting: str,
    *rest: Any,
) -> tuple[Tensor, ...]:
    """With `y_dtype` it also gives forward's result, which a caller then need not keep. Only that takes `bias`."""
    mean, scale = statistics.reshape(*h.shape[:-1], 2).split(1, -1)
    normed, grad_y = (h - mean) * scale, widen(grad_y)
    g = grad_y * _gain(weight, casting)
    along_ones = g.mean(-1, keepdim=True) if centered else 0
    grad_h = (g - along_ones - normed * (g * normed).mean(-1, keepdim=True)) * scale
    if grad_summed is not None:
        grad_h = grad_h + grad_summed
    of_parameters = (grad_y * normed).sum_to_size(h.shape[-1]), grad_y.sum_to_size(h.shape[-1])
    return grad_h, grad_h, *of_parameters, _with_parameters(normed, weight, rest[-2], casting, h.dtype)


@normalize_backward.outputs
def _(grad_y: Tensor, grad_summed: Tensor | None, h: Tensor, *options: Any) -> tuple[Tensor, ...]:
    needs_input, copy_dtype, weight_dtype, bias_dtype, _, y_dtype = options[-6:]
    return (
        empty_if(needs_input, h, h.shape),
        optional_output(h, h.shape, copy_dtype),
        optional_output(h, h.shape[-1:], weight_dtype),
        optional_output(h, h.shape[-1:], bias_dtype),
        optional_output(h, h.shape, y_dtype),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, residual, weight, bias, _, ctx.centered, ctx.casting, _ = inputs
    _, summed, statistics = output
    ctx.save_for_backward(x if residual is None else summed, statistics, weight)
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, residual, weight, bias)]
    if residual is None:
        ctx.mark_non_differentiable(summed, statistics)


@normalize.gradient(_save, outputs=2)
def _(ctx: Any, grad_y: Tensor | None, grad_summed: Tensor) -> list[Tensor | None]:
    h, statistics, weight = ctx.saved_tensors
    wanted = [dtype if needed else None for dtype, needed in zip(ctx.dtypes, ctx.needs_input_grad, strict=False)]
    addends = [dtype for dtype in wanted[:2] if dtype is not None]
    if grad_y is None:
        return [dtype and to_dtype(grad_summed, dtype) for dtype in wanted[:2]] + [None, None]
    copy_dtype = next((dtype for dtype in addends if dtype != h.dtype), None)
    from_residual = None if ctx.dtypes[1] is None else grad_summed
    options = (ctx.centered, ctx.casting, bool(addends), copy_dtype, *wanted[2:], None, None)
    grad_h, grad_h_copy, *of_parameters, _ = normalize_backward(grad_y, from_residual, h, statistics, weight, *options)
    return [grad_h if dtype == h.dtype else grad_h_copy for dtype in wanted[:2]] + of_parameters


def _norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    out_dtype: torch.dtype | None,
    casting: str = "torch",
) -> tuple[Tensor, Tensor]:
    check_floats(op, input=x, residual=residual, weight=weight, bias=bias)
    if not isinstance(normalized_shape, (tuple, list)) or len(normalized_shape) == 0:
        raise TypeError(complaint(op, "normalized_shape", normalized_shape, "a sequence of sizes"))
    rank = len(normalized_shape)
    if x.shape[-rank:] != tuple(normalized_shape):
        raise shape_error(op, "input", x, f"one that ends in {tuple(normalized_shape)}")
    widest = x
    for name, tensor in (("residual", residual), ("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_shape(op, name, tensor, x.shape if name == "residual" else normalized_shape)
            check_mixable(op, f"the dtype of {name}", tensor.dtype, x.dtype)
    if residual is not None and residual.dtype == torch.float32:
        widest = residual

    centered = op.endswith("layer_norm")
    if casting == "torch":
        dtype = result_dtype("layer_norm" if centered else "rms_norm", widest)
    else:
        check_choice(op, "casting", casting, ("torch", "llama", "gemma"))
        dtype = (
            torch.promote_types(widest.dtype, weight.dtype)
            if casting == "llama" and weight is not None
            else widest.dtype
        )
    dtype = out_dtype or dtype
    check_mixable(op, "out_dtype", dtype, widest.dtype)
    eps = torch.finfo(accumulator(x.dtype)).eps if eps is None else eps
    tensors = [x, residual, weight, bias]
    if rank > 1:
        tensors = [None if t is None else merge_dims(t, t.dim() - rank, t.dim()) for t in tensors]
    y, summed, _ = normalize(*tensors, eps, centered, casting, dtype)
    if rank > 1:
        y, summed = y.view(x.shape), summed if residual is None else summed.view(x.shape)
    return y, summed


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`. `out_dtype` spares the cast before a half-precision product."""
    return _norm("layer_norm", input, None, normalized_shape, weight, bias, eps, out_dtype)[0]


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    casting: str = "torch",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`. `out_dtype` spares the cast before a half-precision product.

    With `casting="llama"`, the normalised values are rounded to the input's dtype before the weight multiplies them,
    and a wider weight promotes the result. With `"gemma"`, the multiplier is `1 + weight`. Neither heeds autocast.
    """
    return _norm("rms_norm", input, None, normalized_shape, weight, None, eps, out_dtype, casting)[0]


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `layer_norm(input + residual, ...)` and `input + residual`, in one pass."""
    check_floats("add_layer_norm", residual=residual)
    return _norm("add_layer_norm", input, residual, normalized_shape, weight, bias, eps, out_dtype)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    casting: str = "torch",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(input + residual, ...)` and `input + residual`, in one pass."""
    check_floats("add_rms_norm", residual=residual)
    return _norm("add_rms_norm", input, residual, normalized_shape, weight, None, eps, out_dtype, casting)
