"""linear against cuBLAS."""

import os
from collections.abc import Iterator
from unittest import mock

import torch

from benchmarks.harness import OURS, Race, forward_and_backward, random
from fastops import functional as F

# Rows, output features, input features.
LARGE_SHAPES = [
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (16384, 2304, 768),
    (16384, 768, 3072),
    (16384, 50304, 768),
    (8192, 14336, 4096),
]
THIN_SHAPES = [(16, 4096, 4096), (1, 14336, 4096), (64, 4096, 14336), (8192, 16, 4096), (8192, 4096, 16)]


def linear(label: str, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Iterator[Race]:
    functions = {OURS: F.linear, "cuBLAS": torch.nn.functional.linear}
    inputs = [random(m, k, dtype=dtype), random(n, k, dtype=dtype)]
    return forward_and_backward(f"{label} {m}x{n}x{k}", functions, inputs, group=label)


def races() -> Iterator[Race]:
    for shape in LARGE_SHAPES:
        yield from linear("bf16", *shape)
    for shape in THIN_SHAPES:
        yield from linear("bf16 thin", *shape)
    yield from linear("bf16 unaligned", 16384, 50257, 768)
    yield from linear("float32", 4096, 4096, 4096, torch.float32)
    torch.set_float32_matmul_precision("high")
    yield from linear("TF32", 4096, 4096, 4096, torch.float32)
    torch.set_float32_matmul_precision("highest")
    with mock.patch.dict(os.environ, FASTOPS_PATH="sm80"):
        for shape in LARGE_SHAPES:
            yield from linear("bf16 on sm80", *shape)
