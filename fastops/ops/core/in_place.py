"""What `inplace=True` needs. A registered gradient cannot serve here, since its op must not mutate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import complaint
from fastops.ops.core.registry import autograd_node
from fastops.ops.core.torch_internals import base_of, is_transformed

Gradient = Callable[[Tensor, Tensor], Tensor]


def _forward(ctx: Any, x: Tensor, kept: Tensor | None, update: Callable[[Tensor], None], gradient: Gradient) -> Tensor:
    update(x)
    ctx.gradient = gradient
    ctx.mark_dirty(x)
    ctx.save_for_backward(x if kept is None else kept)
    return x


_overwrite = autograd_node(
    "in_place", _forward, lambda ctx, grad: (ctx.gradient(grad, *ctx.saved_tensors), *[None] * 3)
)


def in_place(
    op: str,
    x: Tensor,
    function: Callable[[Tensor], Tensor],
    update: Callable[[Tensor], None],
    keep: Callable[[Tensor], Tensor] | None,
    gradient: Gradient,
) -> Tensor:
    """Overwrites `x` with `function(x)`.

    In eager mode, `update(x)` does that. Backward is `gradient(grad, kept)`, of what `keep(x)` gave before, or else of
    the result.
    """
    if torch.compiler.is_compiling() or is_transformed():
        return x.copy_(function(x.clone()))  # The compiler removes both copies where it can.
    if x.requires_grad and torch.is_grad_enabled() and base_of(x).is_leaf:
        raise RuntimeError(complaint(op, "input", "a leaf that requires a gradient", "inplace=False"))
    if 0 in x.stride() and x.numel() > 0 and any(s > 1 and t == 0 for s, t in zip(x.shape, x.stride(), strict=True)):
        raise RuntimeError(complaint(op, "input", "expanded, so its elements share memory", "inplace=False"))
    return _overwrite(x, keep(x) if keep else None, update, gradient)
