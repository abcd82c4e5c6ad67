"""Runs an op's plain implementation, and gives its results the dtypes and strides that the kernel's have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.torch_internals import is_under_torch_func


def tensors_in(args: Sequence[Any]) -> list[Tensor]:
    flat = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
    return [item for item in flat if isinstance(item, Tensor)]


def run_plain(body: Callable[..., Any], allocate: Callable[..., Any], args: Sequence[Any]) -> Any:
    """In new tensors, and by operations that autograd and torch.func can follow."""
    first = tensors_in(args)[0]
    with torch.autocast(first.device.type, enabled=False):
        results, likes = body(*args), allocate(*_without_data(args))
    if isinstance(likes, tuple | list):
        return type(likes)(_laid_out(result, like, first) for result, like in zip(results, likes, strict=True))
    return _laid_out(results, likes, first)


def _without_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return [_without_data(item) for item in value] if isinstance(value, list | tuple) else value


def _laid_out(result: Tensor | None, like: Tensor | None, argument: Tensor) -> Tensor | None:
    if like is None:
        return None
    if result is None or (like.numel() == 0 and result.shape != like.shape):
        return argument.new_empty_strided(like.shape, like.stride(), dtype=like.dtype)
    if not is_under_torch_func():
        return result.new_empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(result)
    # vmap knows no strides but those of a permutation.
    order = sorted(range(like.dim()), key=like.stride, reverse=True)
    dense = result.expand(like.shape).permute(order).to(like.dtype, copy=True).contiguous()
    return dense.permute([order.index(dim) for dim in range(like.dim())])


def check_values(is_bad: Tensor, message: str) -> None:
    """For indices, on which a kernel would trap. torch.func cannot branch on values, so there it does nothing."""
    if not is_under_torch_func() and is_bad.any():
        raise IndexError(message)
