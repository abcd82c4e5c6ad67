"""Rotary position embedding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_constant, check_floats, check_shape, complaint, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import accumulator, widen
from fastops.ops.core.registry import kernel


@kernel("rope", "(Tensor x, Tensor cos, Tensor sin, SymInt heads, bool interleaved, bool inverse) -> Tensor")
def rope_op(x: Tensor, cos: Tensor, sin: Tensor, heads: int, interleaved: bool, inverse: bool) -> Tensor:
    pairs = cos.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    cos, sin = cos[:, :, None], (-sin if inverse else sin)[:, :, None]
    a, b = widen(x[:, :, :heads, first]), widen(x[:, :, :heads, second])
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)
    return torch.cat([torch.cat([rotated, x[:, :, :heads, 2 * pairs :]], 3), x[:, :, heads:]], 2)


rope_op.outputs(lambda x, *_: x.new_empty(x.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.heads, ctx.interleaved, ctx.inverse = inputs
    ctx.save_for_backward(cos, sin)


@rope_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return rope_op(grad, *ctx.saved_tensors, ctx.heads, ctx.interleaved, not ctx.inverse), None, None


def checked_tables(cos: Tensor, sin: Tensor, shape: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """As the kernels take them, for an input of that shape and dtype."""
    batch, length, _, head_size = shape
    fits = cos.dim() == 2 or (cos.dim() == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch))
    if not fits or cos.shape[-2] != length or 2 * cos.shape[-1] > head_size:
        accepted = f"[{length}, pairs] or [{batch}, {length}, pairs], with up to {head_size // 2} pairs"
        raise shape_error("rope", "cos", cos, accepted)
    check_shape("rope", "sin", sin, cos.shape)
    tables = []
    for name, table in (("cos", cos), ("sin", sin)):
        check_constant("rope", name, table)
        if accumulator(table.dtype) != accumulator(dtype):
            table = to_dtype(table, accumulator(dtype))
        tables.append(table.unsqueeze(0) if table.dim() == 2 else table)
    return tables


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, heads: int | None = None) -> Tensor:
    """Rotates the first R columns of each head of `x`, which is [B, S, H, D].

    The tables are [S, R/2] or [B, S, R/2]. Column i pairs with i + R/2, or with its neighbour if
    `interleaved`. With `heads`, only that many heads are rotated: Q and K in a packed QKV tensor.
    """
    check_floats("rope", 3, x=x, cos=cos, sin=sin)
    if x.dim() != 4:
        raise shape_error("rope", "x", x, "[batch, length, heads, head size]")
    all_heads = x.shape[2]
    tables = checked_tables(cos, sin, x.shape, x.dtype)
    if heads is not None and not 0 <= heads <= all_heads:
        raise ValueError(complaint("rope", "heads", heads, f"0 to {all_heads}"))
    return rope_op(x, *tables, all_heads if heads is None else heads, interleaved, False)
