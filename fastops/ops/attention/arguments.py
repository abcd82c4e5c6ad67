"""From the arguments of the public attention functions to Options."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastops.ops.attention.options import MAX_HEAD_SIZE, UNLIMITED, Options
from fastops.ops.core.checks import (
    as_int,
    check_dense,
    check_dtype,
    check_floats,
    check_indices,
    check_shape,
    complaint,
    is_integer,
    shape_error,
)
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import accumulator, matmul_dtype
from fastops.ops.core.random import draw_seed

Window = int | tuple[int | None, int | None] | None


def operand_dtype(op: str, **tensors: Tensor) -> torch.dtype:
    """Checks them, and gives the one dtype in which they enter the products."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(complaint(op, name, f"of type {type(x).__name__}", "a tensor"))
    check_floats(op, **tensors)
    dtype = matmul_dtype(next(iter(tensors.values())))
    for name, x in tensors.items():
        check_dtype(op, name, matmul_dtype(x), dtype)
        if x.dim() < 2 or not 0 < x.shape[-1] <= MAX_HEAD_SIZE:
            raise shape_error(op, name, x, f"rows with a head size of 1 to {MAX_HEAD_SIZE}")
    return dtype


def operands(op: str, **tensors: Tensor) -> list[Tensor]:
    dtype = operand_dtype(op, **tensors)
    return [to_dtype(x, dtype) for x in tensors.values()]


def check_boolean(op: str, name: str, mask: Tensor, device: torch.device) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            complaint(op, name, f"of type {getattr(mask, 'dtype', type(mask).__name__)}", "a boolean tensor")
        )
    check_dense(op, name, mask, device)


def as_bias(op: str, attn_mask: Tensor, q: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """With the rank of `shape`, to which it must broadcast, and in a dtype that the kernels read."""
    if isinstance(attn_mask, Tensor) and attn_mask.dtype == torch.bool:
        check_boolean(op, "attn_mask", attn_mask, q.device)
    else:
        check_floats(op, q=q, attn_mask=attn_mask)
        if attn_mask.dtype not in (dtype, accumulator(dtype)):
            if attn_mask.dtype == torch.float64 or (dtype == torch.float64 and attn_mask.dtype != torch.float32):
                raise TypeError(complaint(op, "the dtype of attn_mask", attn_mask.dtype, f"bool, float32 or {dtype}"))
            attn_mask = to_dtype(attn_mask, accumulator(dtype))
    sizes = (1,) * (len(shape) - attn_mask.dim()) + tuple(attn_mask.shape)
    if len(sizes) > len(shape) or any([size != 1 and size != full for size, full in zip(sizes, shape, strict=True)]):
        raise shape_error(op, "attn_mask", attn_mask, f"one that broadcasts to {tuple(shape)}")
    return attn_mask.view(sizes)


def as_sinks(op: str, sinks: Tensor | None, q: Tensor, heads: int) -> Tensor | None:
    """In a dtype that the kernels read."""
    if sinks is None:
        return None
    if not isinstance(sinks, Tensor):
        raise TypeError(complaint(op, "sinks", f"of type {type(sinks).__name__}", "a tensor"))
    check_floats(op, q=q, sinks=sinks)
    check_shape(op, "sinks", sinks, (heads,))
    return sinks if accumulator(sinks.dtype) == accumulator(q.dtype) else to_dtype(sinks, accumulator(q.dtype))


def seed_for(op: str, dropout_p: float, device: torch.device) -> Tensor | None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(complaint(op, "dropout_p", dropout_p, "a probability"))
    return draw_seed(device) if dropout_p > 0 else None


def scale_for(head_size: int, scale: float | None) -> float:
    return 1 / math.sqrt(head_size) if scale is None else scale


def _reach(op: str, window: Window) -> tuple[int, int]:
    if window is None:
        return UNLIMITED, UNLIMITED
    if not isinstance(window, tuple | list):
        if is_integer(window) and window > 0:
            return as_int(window) - 1, as_int(window) - 1
    elif len(window) == 2 and all([side is None or (is_integer(side) and side >= 0) for side in window]):
        before, after = [UNLIMITED if side is None else as_int(side) for side in window]
        return before, after
    raise ValueError(complaint(op, "window", window, "a positive integer, or a pair of counts or Nones"))


def _check_boundaries(op: str, name: str, boundaries: Tensor, device: torch.device) -> None:
    check_indices(op, name, boundaries, device)
    if boundaries.dim() != 1 or boundaries.shape[0] == 0:
        raise shape_error(op, name, boundaries, "[sequences + 1]")


def flash_options(
    op: str,
    q: Tensor,
    dtype: torch.dtype,
    scores_shape: tuple[int, int, int, int],
    head_size: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    attn_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    deterministic: bool = False,
) -> Options:
    """`q` only tells the device, and `dtype` is that of the products."""
    batch, _, queries, keys = scores_shape
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(complaint(op, "softcap", softcap, "None or a positive number"))
    if key_mask is not None:
        check_boolean(op, "key_mask", key_mask, q.device)
        check_shape(op, "key_mask", key_mask, (batch, keys))
    if key_lengths is not None:
        check_indices(op, "key_lengths", key_lengths, q.device)
        check_shape(op, "key_lengths", key_lengths, (batch,))
    if cu_seqlens is not None:
        _check_boundaries(op, "cu_seqlens", cu_seqlens, q.device)
        if attn_mask is not None or key_lengths is not None:
            raise ValueError(complaint(op, "cu_seqlens", "given", "None beside attn_mask or key_lengths"))
        if cu_seqlens_k is not None:
            _check_boundaries(op, "cu_seqlens_k", cu_seqlens_k, q.device)
            check_shape(op, "cu_seqlens_k", cu_seqlens_k, cu_seqlens.shape)
        elif queries != keys:
            raise ValueError(complaint(op, "cu_seqlens_k", None, "boundaries, since q and k differ in length"))
        key_mask = None if key_mask is None else key_mask.reshape(1, batch * keys)
    elif cu_seqlens_k is not None:
        raise ValueError(complaint(op, "cu_seqlens", None, "boundaries, since cu_seqlens_k is given"))
    before, after = _reach(op, window)
    return Options(
        bias=None if attn_mask is None else as_bias(op, attn_mask, q, dtype, scores_shape),
        key_mask=key_mask,
        key_lengths=key_lengths,
        query_starts=cu_seqlens,
        key_starts=cu_seqlens if cu_seqlens_k is None else cu_seqlens_k,
        seed=seed_for(op, dropout_p, q.device),
        before=before,
        after=0 if causal else after,
        deterministic=deterministic,
        scale=scale_for(head_size, scale),
        softcap=softcap or 0.0,
        dropout=dropout_p,
    )
