"""The fused MLPs, forward plus backward."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from benchmarks.harness import Race, compiled, random, with_gradients, work_of
from benchmarks.report import OURS
from fastops import functional as F


def gelu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return linear(gelu(linear(x, w1, b1), approximate="tanh"), w2, b2)


def swiglu_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def race(name: str, ours: Callable[..., Tensor], plain: Callable[..., Tensor], x: Tensor, *parameters: Tensor) -> Race:
    grad = torch.randn_like(x)
    functions = {OURS: ours, "eager": plain, "compile": compiled(plain)}
    runners = {who: with_gradients(function, [x, *parameters], grad) for who, function in functions.items()}
    return Race(name, runners, flops=work_of(runners[OURS], "flops"))


def races() -> Iterator[Race]:
    def weight(rows: int, cols: int) -> Tensor:
        return random(rows, cols, scale=cols**-0.5)

    yield race(
        "GELU MLP 16384x768x3072",
        F.mlp,
        gelu_mlp,
        random(16384, 768),
        weight(3072, 768),
        random(3072),
        weight(768, 3072),
        random(768),
    )
    yield race(
        "SwiGLU MLP 8192x2048x8192",
        F.gated_mlp,
        swiglu_mlp,
        random(8192, 2048),
        weight(8192, 2048),
        weight(8192, 2048),
        weight(2048, 8192),
    )
