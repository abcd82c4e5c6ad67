"""A narrow MLP in one kernel. Backward runs the layers again, so no activation is ever saved."""

from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_dense, check_floats, check_layer, complaint, shape_error
from fastops.ops.core.copy import as_rows, cat, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype
from fastops.ops.core.layout import empty_if
from fastops.ops.core.paths import SIMT, best_path
from fastops.ops.core.registry import composite
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.elementwise.fork import add_gradients
from fastops.ops.matrix.linear_kernels import linear_backward
from fastops.ops.specialised.narrow_mlp_kernels import (
    BACKWARD_SCHEMA,
    MAX_LAYERS,
    MAX_WIDTH,
    narrow_mlp_backward,
    narrow_mlp_backward_to_hidden,
    narrow_mlp_forward,
    weights_in,
)

_NAMES = [f"{kind}{layer + 1}" for layer in range(MAX_LAYERS) for kind in "wb"]
_CHUNK_ROWS = 1 << 19


def _outgrows_one_kernel(x: Tensor, weights: list[Tensor]) -> bool:
    """Its weights would not stay in L1, nor the blocks' sums of their gradients in L2."""
    is_large = len(weights) > 2 and any([max(weight.shape) > MAX_WIDTH // 2 for weight in weights])
    return is_large and x.itemsize == 2 and best_path(x.device) != SIMT


def _chunk_gradients(grad_x: MaybeTensor, grad: Tensor, x: Tensor, parameters: list[Tensor], activation: str) -> Tensor:
    """Writes `grad_x`, and gives the parameters' gradients in float32, end to end."""
    hidden, grad_hidden = narrow_mlp_backward_to_hidden(grad_x, grad, x, parameters, activation)
    operands, parts = zip([*grad_hidden, grad], [x, *hidden], strict=True), list[Tensor]()
    for weight, following in zip(parameters, [*parameters[1:], None], strict=True):
        if weight.dim() == 2:
            grad_y, inputs = next(operands)
            wgrad = (grad_y[: len(x), : weight.shape[0]], inputs[: len(x), : weight.shape[1]], torch.float32)
            has_bias = following is not None and following.dim() == 1
            grads = linear_backward(*wgrad, torch.float32 if has_bias else None, None, None, None, None, False)
            parts += [each.flatten() for each in grads if each is not None]
    return cat(parts, torch.float32)


@composite(BACKWARD_SCHEMA)
def narrow_mlp_gradients(
    grad: Tensor, x: Tensor, parameters: list[Tensor], activation: str, wants_x: bool, wants_parameters: bool
) -> tuple[Tensor, Tensor]:
    """In one kernel; or a chunk of rows at a time, with the weights' gradients on the GEMM."""
    if not (wants_parameters and _outgrows_one_kernel(x, weights_in(parameters))) or torch.is_grad_enabled():
        return narrow_mlp_backward(grad, x, parameters, activation, wants_x, wants_parameters)
    grad_x, grad, rows, total = empty_if(wants_x, x, x.shape), as_rows(grad), as_rows(x), None
    for start in range(0, max(len(rows), 1), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        out = grad_x.view(rows.shape)[chunk] if wants_x else None
        total = add_gradients(total, _chunk_gradients(out, grad[chunk], rows[chunk], parameters, activation))
    assert total is not None
    return grad_x, to_dtype(total, parameters[0].dtype)


narrow_mlp_gradients.outputs(narrow_mlp_backward.allocate)


# A Function does not look into lists, so every parameter has an argument of its own.
@composite(f"(Tensor x, str activation, {', '.join(f'Tensor? {name}' for name in _NAMES)}) -> Tensor")
def narrow_mlp_op(x: Tensor, activation: str, *slots: MaybeTensor) -> Tensor:
    return narrow_mlp_forward(x, [parameter for parameter in slots if parameter is not None], activation)


narrow_mlp_op.outputs(narrow_mlp_op.body)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.activation, *slots = inputs
    ctx.save_for_backward(x, *slots)


@narrow_mlp_op.gradient(_save)
def _(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
    (x, *slots), (wants_x, _, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
    parameters = [parameter for parameter in slots if parameter is not None]
    grad_x, flat = narrow_mlp_gradients(grad, x, parameters, ctx.activation, wants_x, any(wanted))
    if not any(wanted):
        return (grad_x,)
    pieces = iter(flat.split([parameter.numel() for parameter in parameters]))
    return grad_x, None, *[None if slot is None else next(pieces).view(slot.shape) for slot in slots]


def narrow_mlp(x: Tensor, *parameters: MaybeTensor, activation: str = "relu") -> Tensor:
    """Linear layers `w1, b1, w2, b2, ...`, with `activation` between them. Any bias may be `None`.

    There are at most 8 layers, and every width is at most 128.
    """
    op = "narrow_mlp"
    if len(parameters) % 2 or not 0 < len(parameters) <= len(_NAMES):
        accepted = f"a weight, and a bias or None, for each of 1 to {MAX_LAYERS} layers"
        raise ValueError(complaint(op, "the number of parameters", len(parameters), accepted))
    slots: dict[str, Any] = dict(zip(_NAMES, parameters, strict=False))
    check_floats(op, x=x, **slots)
    check_choice(op, "activation", activation, ACTIVATIONS)
    if x.dim() == 0 or not 0 < x.shape[-1] <= MAX_WIDTH:
        raise shape_error(op, "x", x, f"[..., features], with 1 to {MAX_WIDTH} features")
    width, dtype = x.shape[-1], matmul_dtype(x)
    for place in range(0, len(parameters), 2):
        names = _NAMES[place], _NAMES[place + 1]
        weight = check_dense(op, names[0], slots[names[0]], None)
        check_layer(op, names, weight, slots[names[1]], width, dtype)
        width = weight.shape[0]
        if not 0 < width <= MAX_WIDTH:
            raise shape_error(op, names[0], weight, f"1 to {MAX_WIDTH} output features")
    for name, parameter in slots.items():
        if parameter is not None and parameter.dtype != slots["w1"].dtype:
            raise TypeError(complaint(op, f"the dtype of {name}", parameter.dtype, f"{slots['w1'].dtype}, like w1's"))
    return narrow_mlp_op(to_dtype(x, dtype), activation, *parameters, *[None] * (len(_NAMES) - len(parameters)))
