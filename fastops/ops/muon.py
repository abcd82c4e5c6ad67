"""What Muon does between a gradient and its update, for a batch of matrices of one shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import widen
from fastops.ops.core.registry import kernel
from fastops.ops.matrix.gemm import gemm
from fastops.ops.matrix.symmetric import symmetric_gemm
from fastops.ops.multi_tensor import SCALING, gradient_factor, is_skipped

COEFFICIENTS = (3.4445, -4.775, 2.0315)
# The iterates are float16, and are stored times this. A large matrix of norm 1 would have subnormal elements.
SCALE = 256.0


@kernel(
    "optim", f"(Tensor[] gradients, Tensor(a!)[] buffers, float momentum, bool nesterov, {SCALING}) -> (Tensor, Tensor)"
)
def muon_momentum(
    gradients: list[Tensor], buffers: list[Tensor], momentum: float, nesterov: bool, *scaling: Any
) -> tuple[Tensor, Tensor]:
    """Advances the buffers. Returns the stacked directions, in bfloat16, and the squared norm of each."""
    grad_scale, found_inf, grad_norm, max_grad_norm = scaling
    g = widen(torch.stack(gradients)) * gradient_factor(grad_scale, grad_norm, max_grad_norm)
    if is_skipped(found_inf):
        return torch.zeros_like(g), g.new_zeros(len(g))
    means = widen(torch.stack(buffers)).lerp(g, 1 - momentum)
    for buffer, mean in zip(buffers, means, strict=True):
        buffer.copy_(mean)
    directions = g.lerp(means, momentum) if nesterov else means
    return directions, directions.square().flatten(1).sum(1)


@muon_momentum.outputs
def _(gradients: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    first, count = gradients[0], len(gradients)
    return first.new_empty((count, *first.shape), dtype=torch.bfloat16), first.new_empty(count, dtype=torch.float32)


muon_momentum.cost = Cost(argument_bytes=lambda gradients, buffers, *_: bytes_of(gradients, buffers, buffers))


@kernel("optim", "(Tensor directions, Tensor squares, float eps, float scale, SymInt rows, SymInt cols) -> Tensor")
def muon_normalize(directions: Tensor, squares: Tensor, eps: float, scale: float, rows: int, cols: int) -> Tensor:
    """Each matrix times scale / max(norm, eps), in float16. Zeros pad it, which the iteration leaves as they are."""
    x = widen(directions) * (scale / squares.sqrt().clamp(min=eps))[:, None, None]
    return torch.nn.functional.pad(x, (0, cols - x.shape[2], 0, rows - x.shape[1]))


@muon_normalize.outputs
def _(directions: Tensor, squares: Tensor, eps: float, scale: float, rows: int, cols: int) -> Tensor:
    return directions.new_empty((directions.shape[0], rows, cols), dtype=torch.float16)


def gram_runs(shape: Sequence[int], coefficients: Sequence[float], steps: int) -> list[int]:
    """How many steps to take on each Gram matrix. A run of one is the direct form.

    Each further step of a run trades two products with X for three of the Gram matrix's size. It also multiplies the
    negative eigenvalues that rounding has left in that matrix by a squared, so runs are short, and only for the
    coefficients that they were tried on.
    """
    short, long = sorted(shape)
    if short < 256 or 2 * long < 3 * short or tuple(coefficients) != COEFFICIENTS:
        return [1] * steps
    later = max(steps - 3, 0)
    return [run for run in (steps - later, *[2] * (later // 2), later % 2) if run]


def _advance(x: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """Q X, where Q is the polynomial in X Xᵀ that so many steps amount to. All the square matrices commute."""
    (a, b, c), is_tall = coefficients, x.shape[1] > x.shape[2]
    gram = symmetric_gemm(*((x.mT, x) if is_tall else (x, x.mT)), None, SCALE**-2, 0.0, 0.0)
    q = z = symmetric_gemm(gram, gram, gram, c, b, a)
    for _ in range(steps - 1):
        gram = symmetric_gemm(z, symmetric_gemm(gram, z, None, 1.0, 0.0, 0.0), None, 1.0, 0.0, 0.0)
        z = symmetric_gemm(gram, gram, gram, c, b, a)
        q = symmetric_gemm(q, z, None, 1.0, 0.0, 0.0)
    del gram, z
    return gemm(*((x, q) if is_tall else (q, x)), torch.float16, False)


def newton_schulz(x: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """Steps of X = (a I + b X Xᵀ + c (X Xᵀ)²) X, on what `muon_normalize` gives for SCALE. A tall X is transposed."""
    for run in gram_runs(x.shape[1:], coefficients, steps):
        x = _advance(x, coefficients, run)
    return x


def scratch_bytes(shape: Sequence[int]) -> int:
    """The most that one matrix needs at a time: three iterates, or two and five of the Gram matrix's size."""
    size, gram = math.prod(shape), min(shape) ** 2
    return 2 * max(3 * size + gram, 2 * size + 5 * gram)
