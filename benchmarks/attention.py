"""flash_attention against the backends of torch's scaled_dot_product_attention."""

import os
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import Race, forward_and_backward, random, work_of
from benchmarks.report import OURS
from fastops import functional as F

# Batch, heads, key heads, length, head size, causal.
SHAPES = [
    (16, 12, 12, 1024, 64, True),
    (4, 32, 8, 4096, 128, True),
    (2, 16, 16, 8192, 128, False),
    (1, 16, 16, 16384, 128, True),
    (4, 32, 32, 4096, 64, False),
    (4, 8, 8, 4096, 256, True),
]
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def torch_attention(q: Tensor, k: Tensor, v: Tensor, *, backend: SDPBackend, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=q.shape != k.shape).transpose(1, 2)


def training(label: str, peers: list[str], shapes: list = SHAPES, **options: bool) -> Iterator[Race]:
    for batch, heads, kv_heads, length, size, causal in shapes:
        functions = {
            OURS: partial(F.flash_attention, causal=causal, **options),
            **{peer: partial(torch_attention, backend=BACKENDS[peer], causal=causal) for peer in peers},
        }
        inputs = [random(batch, length, count, size) for count in (heads, kv_heads, kv_heads)]
        name = f"{label} {batch}, {heads}/{kv_heads}, {length}, {size}" + (", causal" if causal else "")
        yield from forward_and_backward(name, functions, inputs, group=label)


def decoding(batch: int, keys: int) -> Race:
    q = random(batch, 1, 32, 128).detach()
    ours = [random(batch, keys, 8, 128).detach() for _ in "kv"]
    theirs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in ours]  # as their caches lie
    lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    runners = {
        OURS: partial(F.flash_attention, q, *ours, causal=True, key_lengths=lengths),
        **{
            peer: partial(torch_attention, q, *theirs, backend=backend, causal=False)
            for peer, backend in BACKENDS.items()
        },
    }
    return Race(f"decoding {batch}, 32/8, {keys}, 128", runners, bytes=work_of(runners[OURS], "bytes"))


def races() -> Iterator[Race]:
    yield from training("attention", list(BACKENDS))
    yield from training("deterministic", ["cuDNN"], SHAPES[:3], deterministic=True)
    with mock.patch.dict(os.environ, FASTOPS_PATH="sm80"):
        yield from training("on sm80", ["FlashAttention-2"])
    yield decoding(32, 4096)
    yield decoding(1, 8192)
