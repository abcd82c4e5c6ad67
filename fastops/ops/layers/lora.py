"""LoRA inside a product: `x @ weight.T + scale * dropout(x) @ a.T @ b.T`.

With `low = dropout(x) @ a.T`, that is one product of `[x, low]` and `[weight, scale * b]`. So the adapter is a few more
steps of the GEMM's mainloop, under any epilogue, and its result never reaches memory. The input's gradient folds in the
same way. The adapters of layers that share an input lie side by side in `low`.
"""

from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import as_rows
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.elementwise.dropout import dropout_op
from fastops.ops.elementwise.fork import add_gradients
from fastops.ops.matrix.gemm import gemm_into
from fastops.ops.matrix.linear_kernels import linear_forward
from fastops.ops.matrix.lora_kernels import lora_backward, lora_pack, lora_wgrad

# Each adapter's columns start on 16 bytes, and all fill whole stages of the GEMM, since TMA is slow at padding them.
_ALIGNMENT, _STAGE = 8, 64


class Adapter(NamedTuple):
    a: Tensor  # [rank, in_features]
    b: Tensor  # [out_features, rank]
    scale: float
    seed: MaybeTensor  # of its dropout, if it has any
    p: float
    layer: int = 0  # among those of a stack
    first_row: int = 0  # in the product's weight
    first_rank: int = 0


class Folded(NamedTuple):
    """The second pair of a product's operands, and what backward needs of it."""

    low: Tensor
    a: Tensor
    b: Tensor
    adapters: tuple[Adapter, ...]
    trains_a: bool
    trains_b: bool
    tf32: bool


class Gradients(NamedTuple):
    low: MaybeTensor
    b: list[Tensor]  # of each adapter, if any is trained


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _lists(adapters: Any) -> list[list[Any]]:
    a, b, scales, _, _, _, first_rows, first_ranks = map(list, zip(*adapters, strict=True))
    return [a, b, scales, first_rows, first_ranks]


def _has_dropout(adapters: Any) -> bool:
    return any([adapter.seed is not None for adapter in adapters])


def _dropped(x: Tensor, adapter: Adapter) -> Tensor:
    return x if adapter.seed is None else dropout_op(x, adapter.seed, adapter.p)


def _ranks(adapter: Adapter) -> slice:
    return slice(adapter.first_rank, adapter.first_rank + _round_up(adapter.a.shape[0], _ALIGNMENT))


def forward(x: Tensor, products: list[tuple[Adapter, ...]], rows: int) -> list[Folded]:
    """For products that share `x`, and whose weights have so many rows each."""
    owns, rank = list[list[Adapter]](), 0
    for adapters in products:
        owns.append([])
        for adapter in adapters:
            owns[-1].append(adapter._replace(first_rank=rank) if rank else adapter)
            rank += _round_up(adapter.a.shape[0], _ALIGNMENT)
    placed = [adapter for own in owns for adapter in own]
    first_rows = [place * rows + adapter.first_row for place, own in enumerate(owns) for adapter in own]
    rank, tf32 = _round_up(rank, _STAGE), x.dtype is torch.float32 and allows_tf32()
    *factors, _, first_ranks = _lists(placed)
    a, b = lora_pack(*factors, first_rows, first_ranks, len(products) * rows, rank, x.dtype)
    if _has_dropout(placed):
        flat = as_rows(x)
        low = x.new_empty((flat.shape[0], rank))
        for adapter in placed:  # The last also writes the padding, from a's zeros.
            ranks = slice(adapter.first_rank, None) if adapter is placed[-1] else _ranks(adapter)
            gemm_into(low[:, ranks], _dropped(flat, adapter), a[ranks].t(), None, False, tf32)
    else:
        low = linear_forward(x, a, None, None, x.dtype, tf32)

    folded = []
    for place, own in enumerate(map(tuple, owns)):
        trained = any([each.a.requires_grad for each in own]), any([each.b.requires_grad for each in own])
        folded.append(
            Folded(low, a, b if len(products) == 1 else b[place * rows : (place + 1) * rows], own, *trained, tf32)
        )
    return folded


def backward(saved: Folded, grad: Tensor, needs_input: bool) -> Gradients:
    matrix, low = saved.b if needs_input or saved.trains_a else None, saved.low if saved.trains_b else None
    if matrix is None and low is None:
        return Gradients(None, [])
    grads = lora_backward(grad, matrix, low, *_lists(saved.adapters)[1:], saved.tf32)
    return Gradients(None, grads) if matrix is None else Gradients(grads[0], grads[1:])


def for_dgrad(saved: Folded, gradients: Any, addend: MaybeTensor) -> tuple[tuple[Tensor, ...], MaybeTensor]:
    """The second pair of the product for the input's gradient, and its addend.

    Dropout's mask covers the adapter's share alone, which therefore becomes part of the addend.
    """
    if not _has_dropout(saved.adapters):
        return (gradients.low, saved.a), addend
    for adapter in saved.adapters:
        ranks = _ranks(adapter)
        share = linear_forward(gradients.low[..., ranks], saved.a[ranks].t(), None, None, saved.a.dtype, saved.tf32)
        addend = add_gradients(addend, _dropped(share, adapter))
    return (), addend


def resolve(saved: Folded, gradients: Any, x: Any, layers: int) -> list[tuple[MaybeTensor, MaybeTensor]]:
    """The gradients of each layer's a and b. `x` is the input, which only a trained a needs."""
    grads_a = []
    if saved.trains_a:
        for group in [[each] for each in saved.adapters] if _has_dropout(saved.adapters) else [saved.adapters]:
            a, *_, first_ranks = _lists(group)
            grads_a += lora_wgrad(_dropped(x, group[0]), gradients.low, a, first_ranks, saved.tf32)
    results: list[tuple[MaybeTensor, MaybeTensor]] = [(None, None)] * layers
    for adapter, of_a, of_b in zip_longest(saved.adapters, grads_a, gradients.b):
        results[adapter.layer] = of_a, of_b
    return results
