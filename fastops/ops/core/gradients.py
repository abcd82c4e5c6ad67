"""What the gradient formulas share."""

import torch

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.torch_internals import is_transformed


def may_run_backward() -> bool:
    """An exported program may be trained, whatever mode it was traced in."""
    return torch.is_grad_enabled() or torch.compiler.is_exporting()


def trained_dtype(tensor: MaybeTensor) -> torch.dtype | None:
    """Backward kernels are asked for a gradient by its dtype, and a frozen tensor asks for none."""
    return tensor.dtype if tensor is not None and tensor.requires_grad else None


def adds_own_gradients() -> bool:
    """Whether a tensor with two consumers may be forked into two aliases, whose gradients our kernels then add.

    A registered op may not return aliases. Under compile, the compiler adds the gradients.
    """
    return torch.is_grad_enabled() and not torch.compiler.is_compiling() and not is_transformed()
