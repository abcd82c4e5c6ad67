"""What `inplace=True` needs. A registered gradient cannot serve here, since its op must not mutate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import complaint
from fastops.ops.core.gradients import refuse_second_derivative

Update = Callable[[Tensor], Tensor]
Gradient = Callable[[Tensor, Tensor], Tensor]


class FastopsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, op: str, update: Update, gradient: Gradient) -> Tensor:
        ctx.op, ctx.gradient = op, gradient
        ctx.mark_dirty(x)
        ctx.save_for_backward(update(x))
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_second_derivative(ctx.op)
        return ctx.gradient(grad, *ctx.saved_tensors), None, None, None


def in_place(op: str, x: Tensor, function: Update, update: Update, gradient: Gradient) -> Tensor:
    """Overwrites `x` with `function(x)`.

    In eager mode, `update(x)` does that and returns a tensor to save, and `gradient(grad, saved)` is the backward.
    """
    if torch.compiler.is_compiling():
        return x.copy_(function(x.clone()))  # The compiler removes both copies where it can.
    if x.requires_grad and torch.is_grad_enabled() and (x if x._base is None else x._base).is_leaf:
        raise RuntimeError(complaint(op, "input", "a leaf that requires a gradient", "inplace=False"))
    if any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)) and x.numel() > 0:
        raise RuntimeError(complaint(op, "input", "expanded, so its elements share memory", "inplace=False"))
    return FastopsInPlace.apply(x, op, update, gradient)
