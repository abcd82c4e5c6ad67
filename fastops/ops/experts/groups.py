"""Products and sums over groups of rows, without gradients. Group g has the rows from `ends[g - 1]` to `ends[g]`.

With `tokens`, row r of the groups is row `tokens[r]` of the first operand.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.plain import check_values
from fastops.ops.core.registry import kernel
from fastops.ops.core.torch_internals import is_exporting_to_onnx, is_under_torch_func


def padded_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Each row starts on a multiple of 16 bytes, as in the results of torch's grouped product."""
    vector = 16 // (dtype or like.dtype).itemsize
    pitch = torch.sym_max((shape[-1] + vector - 1) // vector * vector, 1)
    strides = (pitch, 1) if len(shape) == 2 else (torch.sym_max(shape[1], 1) * pitch, pitch, 1)
    return like.new_empty_strided(shape, strides, dtype=dtype)


def count_rows(a: Tensor, tokens: MaybeTensor) -> int:
    return a.shape[0] if tokens is None else tokens.shape[0]


def gathered(a: Tensor, tokens: MaybeTensor) -> Tensor:
    return widen(a) if tokens is None else widen(a)[tokens.long()]


def _hides_values() -> bool:
    return is_under_torch_func() or is_exporting_to_onnx()


def _each_group(function: Callable[..., Tensor], ends: Tensor, *matrices: Tensor) -> list[Tensor]:
    """`function(group, *rows of each matrix)`. Where the ends cannot be read, the other groups' rows come as zeros."""
    rows = matrices[0].shape[0]
    bounds = torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), rows)])
    if _hides_values():
        row = torch.arange(rows, device=ends.device)[:, None]
        masks = [(bounds[group] <= row) & (row < bounds[group + 1]) for group in range(ends.shape[0])]
        return [function(group, *[x.where(mask, 0) for x in matrices]) for group, mask in enumerate(masks)]
    check_values(bounds.diff() < 0, f"fastops: the offsets of groups must rise, from 0 to at most {rows}")
    parts = zip(*[x.split(bounds.diff().tolist())[:-1] for x in matrices], strict=True)
    return [function(group, *each) for group, each in enumerate(parts)]


@kernel(
    "moe",
    "(Tensor a, Tensor b, Tensor ends, Tensor? tokens, Tensor? bias, ScalarType dtype, bool clears_ungrouped, "
    "bool tf32) -> Tensor",
)
def grouped_gemm(a: Tensor, b: Tensor, ends: Tensor, tokens: MaybeTensor, bias: MaybeTensor, *_: object) -> Tensor:
    """Each group's rows times its matrix of b, plus its bias. The kernel writes the rows after the last group only if
    it `clears_ungrouped`.
    """
    a, matrices, width = gathered(a, tokens), b.unbind(), b.shape[2]
    biases = None if bias is None else bias.expand(len(matrices), width).unbind()

    def product(group: int, rows: Tensor, ones: Tensor) -> Tensor:
        result = rows @ widen(matrices[group])
        return result if biases is None else result + ones * biases[group]

    parts = _each_group(product, ends, a, a.new_ones(a.shape[0], 1))
    if _hides_values():
        return sum(parts, a.new_zeros(a.shape[0], width))
    return torch.cat([*parts, a.new_zeros(a.shape[0] - sum(map(len, parts)), width)])


@grouped_gemm.outputs
def _(
    a: Tensor, b: Tensor, ends: Tensor, tokens: MaybeTensor, bias: MaybeTensor, dtype: torch.dtype, *_: bool
) -> Tensor:
    return padded_empty(a, (count_rows(a, tokens), b.shape[2]), dtype)


@kernel(
    "moe", "(Tensor a, Tensor b, Tensor ends, Tensor? tokens, bool transposes, ScalarType dtype, bool tf32) -> Tensor"
)
def grouped_wgrad(a: Tensor, b: Tensor, ends: Tensor, tokens: MaybeTensor, transposes: bool, *_: object) -> MaybeTensor:
    """aᵀ b over each group's rows, or if it `transposes`, bᵀ a."""
    parts = _each_group(lambda _, x, y: y.T @ x if transposes else x.T @ y, ends, gathered(a, tokens), widen(b))
    return torch.stack(parts) if parts else None


@grouped_wgrad.outputs
def _(
    a: Tensor, b: Tensor, ends: Tensor, tokens: MaybeTensor, transposes: bool, dtype: torch.dtype, tf32: bool
) -> Tensor:
    sides = (b.shape[1], a.shape[1]) if transposes else (a.shape[1], b.shape[1])
    return padded_empty(a, (ends.shape[0], *sides), dtype)


@kernel("moe", "(Tensor x, Tensor ends, Tensor? tokens, Tensor? slots, Tensor? weights, ScalarType dtype) -> Tensor")
def group_sums(
    x: Tensor, ends: Tensor, tokens: MaybeTensor, slots: MaybeTensor, weights: MaybeTensor, dtype: torch.dtype
) -> MaybeTensor:
    """Of each group's rows. With weights, row r is `weights.flatten()[slots[r]] * x[tokens[r]]`."""
    rows = gathered(x, tokens) if weights is None else gathered(x, tokens) * gathered(weights.reshape(-1, 1), slots)
    parts = _each_group(lambda _, part: part.sum(0), ends, rows)
    return torch.stack(parts) if parts else None


group_sums.outputs(lambda x, ends, tokens, slots, weights, dtype: x.new_empty((ends.shape[0], x.shape[1]), dtype=dtype))

grouped_gemm.cost = Cost(flops=lambda a, b, ends, tokens, *_: 2 * count_rows(a, tokens) * b.shape[1] * b.shape[2])
grouped_wgrad.cost = Cost(flops=lambda a, b, *_: 2 * a.shape[1] * b.numel())
