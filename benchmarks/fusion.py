"""Functions under `fastops.fuse`: their kernels, and the wait for a first result."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import fastops
from benchmarks.harness import Deferred, Race, compiled, forward_and_backward, random
from benchmarks.report import OURS, Result

ELEMENTS = 1 << 26
COMPILERS = {OURS: fastops.fuse, "compile": compiled}


def affine_relu(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return torch.relu(x * y + b)


def snake(x: Tensor, frequency: Tensor) -> Tensor:
    return x + torch.sin(frequency * x) ** 2 / frequency


def flat_inputs() -> list[Tensor]:
    return [random(ELEMENTS, dtype=torch.float32) for _ in range(3)]


@torch.no_grad()
def time_first_call(who: str) -> float:
    """In milliseconds. CUDA has started and the allocator is warm, so that only the compiler is timed."""
    inputs = flat_inputs()
    expected = affine_relu(*inputs)
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = COMPILERS[who](affine_relu)(*inputs)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    torch.testing.assert_close(result, expected)
    return elapsed * 1e3


def first_calls(name: str) -> Result:
    """Each in a process of its own, with empty caches."""
    times = {}
    for who in COMPILERS:
        with tempfile.TemporaryDirectory() as folder:
            caches = {
                each: f"{folder}/{each}" for each in ("FASTOPS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
            }
            command = [sys.executable, "-m", "benchmarks.fusion", who]
            printed = subprocess.check_output(command, env=os.environ | caches, cwd=Path(__file__).parent.parent)
        times[who] = round(float(printed.split()[-1]), 1)
    return Result(name, "", 0, 0, times)


def races() -> Iterator[Race | Deferred]:
    yield Deferred("relu(x*y+b) first call", first_calls)
    rows, cols = 16384, 4096
    frequency = random(cols).detach().abs().add(1).requires_grad_()
    for name, function, inputs in (
        ("relu(x*y+b) 2^26 float32", affine_relu, flat_inputs()),
        (f"snake {rows}x{cols}, a frequency per column", snake, [random(rows, cols), frequency]),
    ):
        functions = {OURS: fastops.fuse(function), "eager": function, "compile": compiled(function)}
        yield from forward_and_backward(name, functions, inputs, unit="bytes")


if __name__ == "__main__":
    print(time_first_call(sys.argv[1]))
