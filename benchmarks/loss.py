"""linear_cross_entropy, forward plus backward."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import OURS, Race, compiled, random, with_gradients
from fastops import functional as F


def unfused(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(torch.nn.functional.linear(x, weight).float(), target)


def races() -> Iterator[Race]:
    for tokens, width, vocabulary in ((16384, 768, 50257), (8192, 4096, 128256)):
        inputs = [random(tokens, width), random(vocabulary, width, scale=width**-0.5)]
        target = torch.randint(vocabulary, (tokens,), device="cuda")
        functions = {OURS: F.linear_cross_entropy, "eager": unfused, "compile": compiled(unfused)}
        runners = {who: with_gradients(partial(function, target=target), inputs) for who, function in functions.items()}
        yield Race(
            f"linear + cross-entropy {tokens}x{width}x{vocabulary}", runners, flops=6 * tokens * width * vocabulary
        )
