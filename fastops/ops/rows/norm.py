"""LayerNorm and RMSNorm, with an optional residual added first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_floats, check_mixable, check_shape, complaint, shape_error
from fastops.ops.core.copy import merge_dims
from fastops.ops.core.dtypes import accumulator, result_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.memo import by_signature
from fastops.ops.layers import norm


@by_signature
def norm_options(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    out_dtype: torch.dtype | None,
    casting: str,
) -> norm.Options:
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
    return norm.Options(centered, torch.finfo(accumulator(x.dtype)).eps if eps is None else eps, casting, dtype)


def _norm(op: str, x: Tensor, residual: Any, shape: Sequence[int], weight: Any, bias: Any, *settings: Any) -> Any:
    options = norm_options(op, x, residual, shape, weight, bias, *settings)
    layer, rank = norm.layer_norm if options.centered else norm.rms_norm, len(shape)
    if rank == 1:
        return layer(x, residual, Parameters(weight, bias), options)
    rows: list[Any] = [
        None if t is None else merge_dims(t, t.dim() - rank, t.dim()) for t in (x, residual, weight, bias)
    ]
    return [each.view(x.shape) for each in layer(rows[0], rows[1], Parameters(rows[2], rows[3]), options)]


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
    return _norm("layer_norm", input, None, normalized_shape, weight, bias, eps, out_dtype, "torch")[0]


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
    y, summed = _norm("add_layer_norm", input, residual, normalized_shape, weight, bias, eps, out_dtype, "torch")
    return y, summed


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
    y, summed = _norm("add_rms_norm", input, residual, normalized_shape, weight, None, eps, out_dtype, casting)
    return y, summed
