"""`x @ weight.T + bias + residual`, and the backward of every linear layer, whatever its epilogue."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import FROZEN, Layer, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.layers.weight import Training, Weight, prepare
from fastops.ops.matrix.linear_kernels import (
    linear_backward,
    linear_backward_accumulate,
    linear_forward,
    linear_wgrad_pair,
)

_NO_DERIVATIVES = (None, None)


class Saved(NamedTuple):
    input: MaybeTensor  # for the weight's gradient
    matrix: MaybeTensor  # for the input's
    training: Training
    dtype: torch.dtype  # of the product


class Pending(NamedTuple):
    """The parameters' gradients, put off until `resolve` or `resolve_pair`."""

    saved: Saved
    grad: Tensor


class Gradients(NamedTuple):
    input: Any
    residual: MaybeTensor
    weights: Any  # Parameters, or Pending
    second_input: Any  # times the second derivative


def save(x: MaybeTensor, weight: Weight, wanted: Wanted | None) -> Any:
    """For the forward of any epilogue. A caller that keeps `x` itself, or will compute it again, gives None."""
    if wanted is None:
        return None
    matrix, _, training = weight
    return Saved(x if training.weight else None, matrix if wanted.input else None, training, matrix.dtype)


def with_input(saved: Saved, x: MaybeTensor) -> Saved:
    _, matrix, training, dtype = saved
    return Saved(x if training.weight else None, matrix, training, dtype)


def forward(
    x: Tensor, residual: MaybeTensor, weight: Weight, dtype: torch.dtype, wanted: Wanted | None
) -> tuple[Tensor, Saved]:
    """The residual has `dtype`, as the result will."""
    return linear_forward(x, weight.matrix, weight.bias, residual, dtype, allows_tf32()), save(x, weight, wanted)


def backward(
    saved: Saved,
    grad: MaybeTensor,
    *,
    derivatives: tuple[MaybeTensor, MaybeTensor] = _NO_DERIVATIVES,
    addend: MaybeTensor = None,
    defer: bool = False,
) -> Gradients:
    """The input's gradient comes times each of the `derivatives` of the activation before, or plus the `addend`."""
    if grad is None:
        return Gradients(None, None, FROZEN, None)
    grad_z = to_dtype(grad, saved.dtype)
    (x, matrix, training, _), epilogue = saved, (*derivatives, addend, allows_tf32())
    if defer:
        grad_x = second = None
        if matrix is not None:
            grad_x, second, _, _ = linear_backward(grad_z, None, None, None, matrix, *epilogue)
        return Gradients(grad_x, grad, Pending(saved, grad_z) if training.is_trained else FROZEN, second)
    if matrix is None and not training.is_trained:
        return Gradients(None, grad, FROZEN, None)
    if x is not None and (total := training.existing_gradient()) is not None:
        grad_x, second, *grads = linear_backward_accumulate(total, grad_z, x, None, training.bias, matrix, *epilogue)
        torch.autograd.graph.increment_version(total)
    else:
        grad_x, second, *grads = linear_backward(grad_z, x, training.weight, training.bias, matrix, *epilogue)
    return Gradients(grad_x, grad, training.gradients(*grads), second)


def lack_input(*gradients: Parameters | Pending | None) -> bool:
    """Whether any waits for an input that forward did not keep."""
    return any(
        [type(each) is Pending and each.saved.training.weight and each.saved.input is None for each in gradients]
    )


def _input_of(pending: Pending, x: MaybeTensor) -> MaybeTensor:
    kept, _, training, _ = pending.saved
    return x if kept is None and training.weight else kept


def resolve(pending: Any, x: MaybeTensor = None) -> Parameters:
    """`x` is the input, computed again. Gradients that are not pending stay as they are."""
    if type(pending) is not Pending:
        return pending
    _, _, training, dtype = pending.saved
    return backward(Saved(_input_of(pending, x), None, training, dtype), pending.grad).weights


def resolve_pair(first: Any, x: MaybeTensor, second: Any) -> tuple[Parameters, Parameters]:
    """A small weight has too few tiles for the GPU, and two fill it better. `x` is the input of the first."""
    if type(first) is not Pending or type(second) is not Pending:
        return resolve(first, x), resolve(second)
    one, other = first.saved.training, second.saved.training
    grads = linear_wgrad_pair(
        *(first.grad, _input_of(first, x), one.weight, one.bias),
        *(second.grad, second.saved.input, other.weight, other.bias),
        allows_tf32(),
    )
    return one.gradients(*grads[:2]), other.gradients(*grads[2:])


class Options(NamedTuple):
    dtype: torch.dtype


def _forward(
    x: Tensor, residual: MaybeTensor, parameters: Parameters, options: Options, wanted: Wanted | None
) -> tuple[Tensor, Saved]:
    return forward(x, residual, prepare(parameters, x.dtype), options.dtype, wanted)


linear = Layer("linear", _forward, backward)
