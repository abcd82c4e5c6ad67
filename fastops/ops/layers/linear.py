"""`x @ weight.T + bias + residual`, and the backward of every linear layer, whatever its epilogue."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import FROZEN, Adapted, Layer, Parameters, Wanted
from fastops.ops.core.torch_internals import allows_tf32
from fastops.ops.elementwise.arithmetic import mul_op
from fastops.ops.layers import float8, lora
from fastops.ops.layers.weight import Training, Weight, fold, prepare, quantize
from fastops.ops.matrix.float8_kernels import float8_linear
from fastops.ops.matrix.linear_kernels import (
    linear_backward,
    linear_backward_accumulate,
    linear_forward,
    linear_wgrad_pair,
    takes_second_pair_in_place,
)

_NO_DERIVATIVES = (None, None)


class Saved(NamedTuple):
    input: MaybeTensor  # for the weight's gradient
    matrix: MaybeTensor  # for the input's
    training: Training
    dtype: torch.dtype  # of the product
    folded: lora.Folded | None = None
    quantized: float8.Saved | None = None


class Pending(NamedTuple):
    """The parameters' gradients, put off until `resolve` or `resolve_pair`."""

    saved: Saved
    grad: MaybeTensor  # for the weight and the bias
    adapters: lora.Gradients | None = None
    own: Parameters | None = None  # their gradients, if only the adapters' wait


class Gradients(NamedTuple):
    input: Any
    residual: MaybeTensor
    weights: Any  # Parameters, or Pending
    second_input: Any  # times the second derivative
    scales: tuple[MaybeTensor, MaybeTensor] = (None, None)  # the tensorwise ones of those two, if FP8 has found them


def save(x: MaybeTensor, weight: Weight, wanted: Wanted | None) -> Any:
    """For the forward of any epilogue. A caller that keeps `x` itself, or will compute it again, gives None."""
    if wanted is None:
        return None
    matrix, _, training, _, folded, _, quantized = weight
    folded = folded if folded and folded.adapters and (wanted.input or training.is_trained) else None
    x = x if training.reads_input else None
    if quantized is None:
        return Saved(x, matrix if wanted.input else None, training, matrix.dtype, folded)
    is_cast_again = wanted.input and quantized.saved.matrix is None
    return Saved(x, matrix if is_cast_again else None, training, quantized.dtype, folded, quantized.saved)


def with_input(saved: Saved, x: MaybeTensor) -> Saved:
    return Saved(x if saved.training.reads_input else None, *saved[1:])


def forward(
    x: Tensor,
    residual: MaybeTensor,
    weight: Weight,
    dtype: torch.dtype,
    wanted: Wanted | None,
    scale: MaybeTensor = None,
) -> tuple[Tensor, Saved]:
    """The residual has `dtype`, as the result will. `scale` is the input's, for FP8."""
    (weight,) = fold(x, weight)
    if weight.recipe:
        (weight,) = quantize(x, [weight], wanted, scale)
        y = float8_linear(*weight.float8_operands, dtype, 0, weight.bias, residual)
    else:
        y = linear_forward(x, weight.matrix, weight.bias, residual, dtype, allows_tf32(), *weight.second_pair)
    return y, save(x, weight, wanted)


def can_share_dgrad(one: Saved, other: Saved) -> bool:
    """Whether one product gives the sum of both layers' gradients for their input, with no copy of an operand."""
    is_plain = all([each.folded is None and each.quantized is None for each in (one, other)])
    return is_plain and one.matrix is not None and other.matrix is not None and takes_second_pair_in_place(one.matrix)


def backward(
    saved: Saved,
    grad: MaybeTensor,
    *,
    derivatives: tuple[MaybeTensor, MaybeTensor] = _NO_DERIVATIVES,
    addend: MaybeTensor = None,
    defer: bool = False,
    scale: MaybeTensor = None,
    sibling: tuple[Any, ...] = (),
) -> Gradients:
    """The input's gradient comes times each of the `derivatives` of the activation before, or plus the `addend`.

    `sibling` is the gradient and the matrix of a layer with the same input, if the two `can_share_dgrad`.
    """
    if grad is None:
        return Gradients(None, None, FROZEN, None)
    if saved.quantized is not None:
        return _float8_backward(saved, saved.quantized, grad, scale, derivatives, addend, defer)
    grad_z = to_dtype(grad, saved.dtype)
    (x, matrix, training, _, folded, _), epilogue = saved, (*derivatives, addend, allows_tf32(), *sibling)
    if folded is not None:
        grad_x, second, pending = _adapted_backward(saved, folded, grad_z, derivatives, addend)
        return Gradients(grad_x, grad, pending if defer else resolve(pending), second)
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


def _adapted_backward(
    saved: Saved, folded: lora.Folded, grad: Tensor, derivatives: tuple[MaybeTensor, MaybeTensor], addend: MaybeTensor
) -> tuple[MaybeTensor, MaybeTensor, Pending]:
    adapters, training, grads_x = lora.backward(folded, grad, saved.matrix is not None), saved.training, _NO_DERIVATIVES
    if saved.matrix is not None:
        second_pair, addend = lora.for_dgrad(folded, adapters, addend)
        is_apart = addend is not None and derivatives[0] is not None  # The epilogue takes the one or the other.
        epilogue = (*(_NO_DERIVATIVES if is_apart else derivatives), addend, allows_tf32())
        grads_x = linear_backward(grad, None, None, None, saved.matrix, *epilogue, *second_pair)
        if is_apart:
            grads_x = [None if each is None else mul_op(grads_x[0], each) for each in derivatives]  # type: ignore[assignment]
    return grads_x[0], grads_x[1], Pending(saved, grad if training.weight or training.bias else None, adapters)


def _float8_backward(
    saved: Saved,
    kept: float8.Saved,
    grad: Tensor,
    scale: MaybeTensor,
    derivatives: Any,
    addend: MaybeTensor,
    defer: bool,
) -> Gradients:
    """The layer has its own copy of the input, so only its adapters' gradients can wait."""
    float8.refuse_higher_derivatives(torch.is_grad_enabled())
    _, matrix, training, dtype, folded, _ = saved
    has_dgrad, grads_x, grad_weight = matrix is not None or kept.matrix is not None, (None,) * 4, None
    adapters = folded and lora.backward(folded, to_dtype(grad, dtype), has_dgrad)
    layouts = (has_dgrad, kept.input is not None)
    rows, columns, grad_bias = float8.quantize(grad, kept.is_rowwise, scale, *layouts, training.bias)
    if has_dgrad:
        second_pair, addend = lora.for_dgrad(folded, adapters, addend) if folded else ((), addend)
        grads_x = float8.dgrad(kept, rows, matrix, second_pair, dtype, derivatives, addend)
    del rows  # before wgrad allocates
    if columns is not None:
        grad_weight = float8.wgrad(kept, columns, training.weight, training.existing_gradient())
    weights: Any = training.gradients(grad_weight, grad_bias)
    if adapters:
        weights = Pending(saved, None, adapters, weights)
    return Gradients(grads_x[0], grad, weights if defer else resolve(weights), grads_x[2], grads_x[1::2])


def lack_input(*gradients: Parameters | Pending | None) -> bool:
    """Whether any waits for an input that forward did not keep."""
    return any(
        [type(each) is Pending and each.saved.training.reads_input and each.saved.input is None for each in gradients]
    )


def _input_of(pending: Pending, x: MaybeTensor) -> MaybeTensor:
    kept, _, training = pending.saved[:3]
    return x if kept is None and training.reads_input else kept


def resolve(pending: Any, x: MaybeTensor = None) -> Any:
    """`x` is the input, computed again. Gradients that are not pending stay as they are."""
    if type(pending) is not Pending:
        return pending
    (_, _, training, dtype, folded, _), x = pending.saved, _input_of(pending, x)
    own = pending.own or backward(Saved(x if training.weight else None, None, training, dtype), pending.grad).weights
    if folded is None:
        return own
    pairs = lora.resolve(folded, pending.adapters, x, training.layers or 1)
    return Adapted(*own, *(zip(*pairs, strict=True) if training.layers else pairs[0]))


def resolve_pair(first: Any, x: MaybeTensor, second: Any) -> tuple[Parameters, Parameters]:
    """A small weight has too few tiles for the GPU, and two fill it better. `x` is the input of the first."""
    if type(first) is not Pending or type(second) is not Pending or first.adapters or second.adapters:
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


linear = Layer("linear", _forward, backward, has_float8=True)
