"""Dropout. The mask is a function of a seed, so backward draws it again instead of storing it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_floats, check_indices, complaint, is_ordinary, shape_error
from fastops.ops.core.copy import copy_into
from fastops.ops.core.dtypes import widen
from fastops.ops.core.in_place import in_place
from fastops.ops.core.layout import empty_like, in_memory_order
from fastops.ops.core.random import draw_seed, philox
from fastops.ops.core.registry import kernel


def _masked(x: Tensor, seed: Tensor, p: float, mask_shape: Sequence[int]) -> Tensor:
    count = math.prod(mask_shape)
    words = philox(seed.view(1), torch.arange(-(-count // 8), device=x.device))
    draws = torch.stack([words & 0xFFFF, words >> 16], -1).flatten()[:count].view(mask_shape)
    return widen(x) * (draws >= math.floor(p * 65536 + 0.5)) * (1 / (1 - p) if p < 1 else 0)


@kernel("dropout", "(Tensor x, Tensor seed, float p) -> Tensor")
def dropout_op(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return _masked(x, seed, p, x.shape)


@kernel("dropout", "(Tensor x, Tensor seed, float p) -> Tensor")
def dropout2d_op(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return _masked(x, seed, p, [*x.shape[:2], *[1] * (x.dim() - 2)])


dropout_op.outputs(lambda x, *_: x.new_empty(x.shape))
dropout2d_op.outputs(lambda x, *_: empty_like(x))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, seed, ctx.p = inputs
    ctx.save_for_backward(seed)


dropout_op.gradient(_save)(lambda ctx, grad: (dropout_op(grad, *ctx.saved_tensors, ctx.p),))
dropout2d_op.gradient(_save)(lambda ctx, grad: (dropout2d_op(grad, *ctx.saved_tensors, ctx.p),))


def _drop_channels_last(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return dropout_op(x.permute(0, 2, 3, 1), seed, p).permute(0, 3, 1, 2)


def _drop_in_memory_order(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return in_memory_order(lambda x: dropout_op(x, seed, p), x)


def _dropout(
    op: str, apply: Callable[..., Tensor], x: Tensor, p: float, training: bool, inplace: bool, seed: Tensor | None
) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(complaint(op, "p", p, "0 to 1"))
    if seed is not None:
        check_indices(op, "seed", seed, x.device)
        if seed.dtype != torch.int64 or seed.numel() != 1:
            raise ValueError(complaint(op, "seed", f"{seed.dtype} of shape {tuple(seed.shape)}", "one int64"))
    if not training or p == 0:
        return x
    key = draw_seed(x.device) if seed is None else seed
    if not inplace:
        return apply(x, key, p)
    return in_place(
        op,
        x,
        lambda x: apply(x, key, p),
        lambda x: copy_into(x, apply(x, key, p)),
        lambda _: key,
        lambda grad, key: apply(grad, key, p),
    )


def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, seed: Tensor | None = None
) -> Tensor:
    """As `torch.nn.functional.dropout`. `seed`, one int64, fixes the mask; otherwise torch's generator draws one."""
    if is_ordinary(input):
        return _dropout("dropout", dropout_op, input, p, training, inplace, seed)
    check_floats("dropout", input=input)
    permuted = input.dim() == 4 and not input.is_contiguous() and input.permute(0, 2, 3, 1).is_contiguous()
    apply = _drop_channels_last if permuted else dropout_op if seed is not None or inplace else _drop_in_memory_order
    return _dropout("dropout", apply, input, p, training, inplace, seed)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, seed: Tensor | None = None
) -> Tensor:
    """As `torch.nn.functional.dropout2d`, which drops whole channels. `seed` is as for `dropout`."""
    check_floats("dropout2d", input=input)
    if input.dim() < 2:
        raise shape_error("dropout2d", "input", input, "[batch, channels, ...]")
    return _dropout("dropout2d", dropout2d_op, input, p, training, inplace, seed)
