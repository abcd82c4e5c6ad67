"""A tensor with two consumers, whose gradients our kernels add rather than the autograd engine's."""

from typing import Any

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import adds_own_gradients
from fastops.ops.core.registry import autograd_node
from fastops.ops.elementwise.arithmetic import add_op

Pair = tuple[Tensor, Tensor]


def add_gradients(first: MaybeTensor, second: MaybeTensor) -> MaybeTensor:
    """Either may not have arrived."""
    return second if first is None else first if second is None else add_op(first, second)


def _forward(ctx: Any, x: Tensor) -> Pair:
    ctx.set_materialize_grads(False)
    return x.detach(), x.detach()


_fork = autograd_node("fork", _forward, lambda ctx, *grads: add_gradients(*grads))


def fork(x: Tensor) -> Pair:
    """`x` under two names. Neither may be changed in place."""
    return _fork(x) if adds_own_gradients() else (x, x)
