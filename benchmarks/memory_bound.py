"""Norms, softmax and SwiGLU. Rates count the fewest bytes that the op must move."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

import fastops
from benchmarks.harness import Race, compiled, forward_and_backward, random
from benchmarks.report import OURS
from benchmarks.timing import Runner

EPS = 1e-5


def liger_kernels() -> dict[str, Callable[..., Tensor]]:
    """Nothing, where Liger is not installed. Each has its default settings."""
    try:
        from liger_kernel.ops.layer_norm import LigerLayerNormFunction
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction
    except ImportError:
        return {}
    return {
        "RMSNorm": lambda x, weight: LigerRMSNormFunction.apply(x, weight, EPS),
        "LayerNorm": lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, EPS),
        "SwiGLU": LigerSiLUMulFunction.apply,
    }


def copy_of(size: int) -> Runner:
    """Moves `size` bytes, so that the ratio to it is the share of copy bandwidth."""
    source = torch.randn(size // 2**21 * 2**18, device="cuda")  # Whole MiB, since a ragged size slows the copy.
    return partial(torch.empty_like(source).copy_, source)


def against_peers(name: str, call: Callable[..., Tensor], inputs: list[Tensor]) -> Iterator[Race]:
    """`call` takes the module to find the op in, then the inputs."""
    plain = partial(call, torch.nn.functional)
    functions = {OURS: partial(call, fastops.functional), "eager": plain, "compile": compiled(plain)}
    rows, cols = inputs[0].shape
    if liger := liger_kernels().get(name):
        functions["Liger"] = liger
    for race in forward_and_backward(f"{name} {rows}x{cols}", functions, inputs, unit="bytes", overwriters=["Liger"]):
        race.yardsticks["copy"] = copy_of(int(race.bytes))
        yield race


def swiglu(ops: ModuleType, gate: Tensor, up: Tensor) -> Tensor:
    return ops.swiglu(gate, up) if ops is fastops.functional else ops.silu(gate) * up


def races() -> Iterator[Race]:
    for rows, cols in ((16384, 768), (32768, 4096)):
        x, weight, bias = random(rows, cols), random(cols), random(cols)
        yield from against_peers("RMSNorm", lambda ops, x, w: ops.rms_norm(x, w.shape, w, EPS), [x, weight])
        yield from against_peers(
            "LayerNorm", lambda ops, x, w, b: ops.layer_norm(x, w.shape, w, b, EPS), [x, weight, bias]
        )
    for rows, cols in ((32768, 4096), (2048, 131072)):
        yield from against_peers("softmax", lambda ops, x: ops.softmax(x, -1), [random(rows, cols)])
    yield from against_peers("SwiGLU", swiglu, [random(8192, 14336), random(8192, 14336)])
