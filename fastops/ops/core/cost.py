"""What a kernel must do at the least. The profiler, the benchmarks and torch's FlopCounterMode all count this way.

FLOPs are those of matrix products, two for each multiply-add, as in torch. Bytes are those of the arguments and the
results, each crossing memory once. A kernel for which that is wrong states its own `Cost`, beside its definition.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


def bytes_of(*values: Any) -> int:
    """Of the tensors among `values`, and in their lists. A broadcast element counts once."""
    total = 0
    for value in values:
        if isinstance(value, list | tuple):
            total += bytes_of(*value)
        elif isinstance(value, Tensor) and value.numel() > 0:
            stored = (size for size, stride in zip(value.shape, value.stride(), strict=True) if stride)
            total += value.nbytes if value.is_contiguous() else math.prod(stored) * value.element_size()
    return total


class Work(NamedTuple):
    """One call's."""

    flops: int
    bytes: int
    dtype: torch.dtype | None  # of the products' operands
    is_upper_bound: bool


@dataclass(frozen=True)
class Cost:
    """Each formula takes the op's arguments."""

    flops: Callable[..., int] | None = None
    argument_bytes: Callable[..., int] = bytes_of  # The results' bytes are added to these.
    skips_work: Callable[..., bool] | None = None  # by values on the device, so that the figures are upper bounds
    operand: int = 0  # the argument whose dtype is multiplied

    def of_call(self, arguments: tuple[Any, ...], results: Any) -> Work:
        return Work(
            self.flops(*arguments) if self.flops else 0,
            self.argument_bytes(*arguments) + bytes_of(results),
            arguments[self.operand].dtype if self.flops else None,
            bool(self.skips_work and self.skips_work(*arguments)),
        )
