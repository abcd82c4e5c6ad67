"""linear against cuBLAS, and two epilogue steps against the kernels that they replace."""

import os
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor

from benchmarks.harness import Race, compiled, forward_and_backward, random
from benchmarks.report import OURS
from fastops import functional as F
from fastops.ops.matrix.linear_kernels import linear_backward, linear_backward_accumulate, linear_rope_forward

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
# Tokens, output features, input features.
ACCUMULATED_SHAPES = [(16384, 3072, 768), (4096, 2048, 2048), (2048, 8192, 2048), (4096, 14336, 4096)]
# Batch, length, query heads, key heads, head size.
QKV_SHAPES = [(16, 1024, 12, 12, 64), (4, 2048, 32, 8, 64), (2, 4096, 32, 8, 128), (1, 1, 32, 8, 128)]


def linear(label: str, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Iterator[Race]:
    functions = {OURS: F.linear, "cuBLAS": torch.nn.functional.linear}
    inputs = [random(m, k, dtype=dtype), random(n, k, dtype=dtype)]
    return forward_and_backward(f"{label} {m}x{n}x{k}", functions, inputs, group=label)


def accumulation(tokens: int, n: int, k: int, dtype: torch.dtype) -> Race:
    """Adds a weight's gradient to one that is already there."""
    grad, x = random(tokens, n).detach(), random(tokens, k).detach()
    ours, theirs, unfused = (torch.zeros(n, k, device="cuda", dtype=dtype) for _ in range(3))
    no_dgrad = (None, None, None, None, False)

    def fused() -> Tensor:
        linear_backward_accumulate(ours, grad, x, None, None, *no_dgrad)
        return ours

    runners = {
        OURS: fused,
        "eager": lambda: theirs.add_(grad.T @ x),
        "unfused": lambda: unfused.add_(linear_backward(grad, x, dtype, None, *no_dgrad)[2]),
    }
    label = f"accumulate into {str(dtype).removeprefix('torch.')}"
    return Race(f"{label} {tokens}x{n}x{k}", runners, label, flops=2 * tokens * n * k)


def qkv_with_rope(batch: int, length: int, query_heads: int, key_heads: int, head_size: int) -> Race:
    width, rotated, heads = query_heads * head_size, query_heads + key_heads, query_heads + 2 * key_heads
    x, weight = random(batch, length, width).detach(), random(heads * head_size, width).detach()
    angles = torch.randn(1, length, head_size // 2, device="cuda")
    cos, sin = angles.cos(), angles.sin()

    def stock() -> Tensor:
        qkv = torch.nn.functional.linear(x, weight).unflatten(2, (heads, head_size))
        (a, b), c, s = qkv[:, :, :rotated].chunk(2, 3), cos[:, :, None], sin[:, :, None]
        return torch.cat([torch.cat([a * c - b * s, b * c + a * s], 3).to(x.dtype), qkv[:, :, rotated:]], 2).flatten(2)

    def unfused() -> Tensor:
        return F.rope(F.linear(x, weight).unflatten(2, (heads, head_size)), cos, sin, heads=rotated).flatten(2)

    runners = {
        OURS: lambda: linear_rope_forward(x, weight, None, cos, sin, rotated, head_size, False, False),
        "eager": stock,
        "compile": compiled(stock),
        "unfused": unfused,
    }
    name = f"QKV with RoPE {batch}x{length}, {heads} heads of {head_size}"
    return Race(name, runners, "QKV with RoPE", flops=2 * batch * length * weight.numel())


def races() -> Iterator[Race]:
    for shape in LARGE_SHAPES:
        yield from linear("bf16", *shape)
    for shape in THIN_SHAPES:
        yield from linear("bf16 thin", *shape)
    yield from linear("bf16 unaligned", 16384, 50257, 768)
    for dtype in (torch.float32, torch.bfloat16):
        for shape in ACCUMULATED_SHAPES:
            yield accumulation(*shape, dtype)
    for qkv_shape in QKV_SHAPES:
        yield qkv_with_rope(*qkv_shape)
    yield from linear("float32", 4096, 4096, 4096, torch.float32)
    torch.set_float32_matmul_precision("high")
    yield from linear("TF32", 4096, 4096, 4096, torch.float32)
    torch.set_float32_matmul_precision("highest")
    with mock.patch.dict(os.environ, FASTOPS_PATH="sm80"):
        for shape in LARGE_SHAPES:
            yield from linear("bf16 on sm80", *shape)
