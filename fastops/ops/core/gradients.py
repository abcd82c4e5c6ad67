"""What the gradient formulas share."""

import torch
from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor


def may_run_backward() -> bool:
    """An exported program may be trained, whatever mode it was traced in."""
    return torch.is_grad_enabled() or torch.compiler.is_exporting()


def dtype_if(needed: bool, tensor: MaybeTensor) -> torch.dtype | None:
    """Backward ops are asked for a gradient by its dtype."""
    return tensor.dtype if needed and tensor is not None else None


def refuse_second_derivative(op: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"fastops.{op} has no second derivative: drop create_graph=True")


def checked_gradients(op: str, grads: tuple[MaybeTensor, ...]) -> list[Tensor]:
    """Those that have arrived, in a backward pass that is not itself recorded."""
    refuse_second_derivative(op)
    return [grad for grad in grads if grad is not None]
