"""Causal attention on packed and padded batches, against our own calls on the same work with no masks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Race, random
from benchmarks.report import OURS
from fastops import functional as F

LENGTHS, COPIES, LONGEST = (4096, 3000, 1900, 1100), 4, 4096
HEADS, SIZE = (32, 8, 8), 128
View = Callable[[Tensor], Tensor]


def unmasked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)


def against_unpacked(
    name: str, shape: tuple[int, int], groups: Sequence[tuple[View, View]], **masks: Tensor
) -> Iterator[Race]:
    """A group has the sequences of one length: a view of their queries, and one of their keys."""
    inputs = [random(*shape, heads, SIZE) for heads in HEADS]
    views = [(of_queries, of_keys, of_keys) for of_queries, of_keys in groups]
    solo = [
        [view(x).detach().contiguous().requires_grad_() for view, x in zip(group, inputs, strict=True)]
        for group in views
    ]

    def ours() -> Tensor:
        return F.flash_attention(*inputs, causal=True, **masks)

    def theirs() -> list[Tensor]:
        return [unmasked(*group) for group in solo]

    def split(*tensors: Tensor) -> list[Tensor]:
        return [view(x) for group in views for view, x in zip(group, tensors, strict=False)]

    yield Race(f"{name} forward", {OURS: lambda: split(ours()), "unpacked": theirs})
    out, outs, grad = ours(), theirs(), torch.randn_like(inputs[0])
    backward = partial(torch.autograd.grad, retain_graph=True)
    runners = {
        OURS: lambda: split(*backward(out, inputs, grad)),
        "unpacked": partial(
            backward, outs, [x for group in solo for x in group], [x.contiguous() for x in split(grad)]
        ),
    }
    yield Race(f"{name} backward", runners)


def in_row(start: int, length: int) -> View:
    return lambda x: x[0, start : start + COPIES * length].unflatten(0, (COPIES, length))


def in_batch(group: int, start: int = 0, stop: int = LONGEST) -> View:
    return lambda x: x[group * COPIES : (group + 1) * COPIES, start:stop]


def races() -> Iterator[Race]:
    lengths = torch.tensor(LENGTHS, device="cuda").repeat_interleave(COPIES)
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    packed = [(in_row(int(starts[i * COPIES]), length),) * 2 for i, length in enumerate(LENGTHS)]
    yield from against_unpacked("packed", (1, int(starts[-1])), packed, cu_seqlens=starts)

    shape, is_real = (len(lengths), LONGEST), torch.arange(LONGEST, device="cuda") < lengths[:, None]
    left = [(in_batch(i, start=LONGEST - length),) * 2 for i, length in enumerate(LENGTHS)]
    yield from against_unpacked("padded on the left", shape, left, key_mask=is_real.flip(1))
    # Queries on the right still see the real keys, so they are part of the work.
    right = [(in_batch(i), in_batch(i, stop=length)) for i, length in enumerate(LENGTHS)]
    yield from against_unpacked("padded on the right", shape, right, key_mask=is_real)
