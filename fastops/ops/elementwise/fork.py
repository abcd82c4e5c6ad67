"""A tensor with two consumers, whose gradients our kernels add rather than the autograd engine's."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.gradients import checked_gradients
from fastops.ops.elementwise.arithmetic import plus

Pair = tuple[Tensor, Tensor]


def adds_own_gradients() -> bool:
    """A fork is two aliases, which a registered op may not return. Under compile, the compiler adds the gradients."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


class FastopsFork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Pair:
        ctx.set_materialize_grads(False)
        return x.detach(), x.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        given = checked_gradients("fork", grads)
        return plus(*given) if len(given) == 2 else next(iter(given), None)


def fork(x: Tensor) -> Pair:
    """`x` under two names. Neither may be changed in place."""
    return FastopsFork.apply(x) if adds_own_gradients() else (x, x)
