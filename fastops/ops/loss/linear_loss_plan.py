"""How the ops with an output layer spend their workspace. docs/fused-loss.md compares the strategies."""

import math

import torch
from torch import Tensor

from fastops.ops.core.dtypes import accumulator

KEEP, EARLY, KEEP_SOME, RECOMPUTE = "keep", "early", "keep_some", "recompute"

# Each chunk reads and writes the whole weight gradient. Below this, that costs more than a second product of logits.
FEWEST_EARLY_TOKENS = 512
_DEFAULT_TOKENS, _DEFAULT_BYTES = 4096, 512 << 20
_BLOCK_BYTES = 256 << 20  # of logits, on which the products run at full speed
_TRANSPOSED_BYTES = 128 << 20
# Whole clusters of GEMM tiles, and whole tiles of every width.
_TOKEN_GRANULE, _CLASS_GRANULE = 256, 768


def _token_bytes(x: Tensor, weight: Tensor) -> int:
    return weight.shape[0] * x.element_size()


def _weight_gradient_bytes(x: Tensor, weight: Tensor) -> int:
    return weight.numel() * accumulator(x.dtype).itemsize


def _early_tokens(x: Tensor, weight: Tensor, needs: list[bool], workspace_bytes: int) -> int:
    return (workspace_bytes - (_weight_gradient_bytes(x, weight) if needs[1] else 0)) // max(_token_bytes(x, weight), 1)


def _even_chunk(total: int, most: int, granule: int) -> int:
    """The size of the fewest chunks that are about equal, in whole granules where `most` allows."""
    if total <= most or most <= 1:
        return max(min(total, most), 1)
    granule = granule if most >= granule else 1
    granules = math.ceil(total / granule)
    return math.ceil(granules / math.ceil(granules / (most // granule))) * granule


def default_workspace(x: Tensor, weight: Tensor) -> int:
    """Enough for the early strategy to run at full speed. Wider types multiply more slowly, and need fewer tokens."""
    return max(_DEFAULT_BYTES, _DEFAULT_TOKENS * 2 * weight.shape[0]) + _weight_gradient_bytes(x, weight)


def choose_strategy(x: Tensor, weight: Tensor, needs: list[bool], may_be_early: bool, workspace_bytes: int) -> str:
    if not any(needs):
        return RECOMPUTE
    # A kept grad_logits gets its upstream gradient through x, and in float16 that product would underflow.
    if x.dtype != torch.float16 and x.shape[0] * _token_bytes(x, weight) <= workspace_bytes:
        return KEEP
    if may_be_early and _early_tokens(x, weight, needs, workspace_bytes) >= min(x.shape[0], FEWEST_EARLY_TOKENS):
        return EARLY
    return KEEP_SOME if x.dtype != torch.float16 and workspace_bytes >= 2 * _BLOCK_BYTES else RECOMPUTE


def early_chunk(x: Tensor, weight: Tensor, needs: list[bool], workspace_bytes: int) -> int:
    return _even_chunk(x.shape[0], _early_tokens(x, weight, needs, workspace_bytes), _TOKEN_GRANULE)


def recomputed_block(x: Tensor, weight: Tensor, workspace_bytes: int) -> tuple[int, int]:
    """Tokens and classes. A block with every token is best, since its part of the weight gradient is final."""
    elements, vocabulary = max(workspace_bytes // x.element_size(), 1), weight.shape[0]
    most_tokens = min(max(4 * math.isqrt(elements), elements // max(vocabulary, 1)), elements)
    tokens = _even_chunk(x.shape[0], most_tokens, _TOKEN_GRANULE)
    return tokens, _even_chunk(vocabulary, elements // tokens, _CLASS_GRANULE)


def head_workspace(weight: Tensor, needs: list[bool]) -> int:
    """For ops that keep no float32 sum of the weight's gradient, and spend its bytes on logits."""
    return _BLOCK_BYTES + (
        4 * weight.numel() - _BLOCK_BYTES // 2 if needs[1] and 8 * weight.numel() > _BLOCK_BYTES else 0
    )


def kept_classes(x: Tensor, weight: Tensor, workspace_bytes: int) -> int:
    """How many classes' grad_logits fit beside a block of the others. As for `keep`, float16 would underflow."""
    class_bytes, vocabulary = max(x.shape[0] * x.element_size(), 1), weight.shape[0]
    if x.dtype == torch.float16:
        return 0
    if vocabulary * class_bytes <= workspace_bytes:
        return vocabulary
    classes = (workspace_bytes - min(workspace_bytes // 2, _BLOCK_BYTES)) // class_bytes
    return classes // _CLASS_GRANULE * _CLASS_GRANULE if classes >= _CLASS_GRANULE else classes // 8 * 8


def divergence_chunk(x: Tensor, weight: Tensor, workspace_bytes: int) -> int:
    """A token takes both heads' logits, unrounded, and their gradient."""
    token_bytes = weight.shape[0] * (2 * accumulator(x.dtype).itemsize + x.element_size())
    return _even_chunk(x.shape[0], workspace_bytes // max(token_bytes, 1), _TOKEN_GRANULE)


def transposed_classes(grad_logits: Tensor) -> int:
    """In TF32, the weight's product takes a transposed copy of so many columns at a time."""
    tokens, classes = grad_logits.shape
    return _even_chunk(classes, _TRANSPOSED_BYTES // max(4 * tokens, 1), _CLASS_GRANULE)


def chunks(total: int, size: int, first: int = 0) -> list[slice]:
    """At least one, so that a sum over no tokens is still written."""
    return [slice(start, min(start + size, total)) for start in range(first, max(total, 1), size)]
