"""The kernels of the linear layer: x @ matrix.T with each epilogue, and one backward for them all.

`matrix` has the dtype of x. A parameter's gradient is asked for by its dtype, in which it leaves the GEMM.
Each product may end its arguments with a second input and matrix, whose product is added before the epilogue.
"""

import math
from typing import Any

from torch import Tensor

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor, widen
from fastops.ops.core.paths import SM90, best_path
from fastops.ops.core.registry import kernel
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.rows.rope import rope_op

_LAYER = "Tensor x, Tensor matrix, Tensor? bias"
_SECOND = "Tensor? x2=None, Tensor? matrix2=None"


def takes_second_pair_in_place(matrix: Tensor) -> bool:
    """Otherwise the kernel gets joined copies, which only a thin pair repays."""
    return matrix.itemsize == 2 and matrix.numel() > 0 and best_path(matrix.device) == SM90


def _affine(x: Tensor, matrix: Tensor, bias: MaybeTensor, x2: MaybeTensor = None, matrix2: Any = None) -> Tensor:
    y = widen(x) @ widen(matrix).T + (0 if bias is None else bias)
    return y if x2 is None else y + (widen(x2) @ widen(matrix2).T).reshape(y.shape)


def _output(x: Tensor, matrix: Tensor, dtype: MaybeDType = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], matrix.shape[0]), dtype=dtype)


@kernel("gemm", f"({_LAYER}, Tensor? residual, ScalarType dtype, bool tf32, {_SECOND}) -> Tensor")
def linear_forward(x: Tensor, matrix: Tensor, bias: MaybeTensor, residual: MaybeTensor, *rest: Any) -> Tensor:
    return _affine(x, matrix, bias, *rest[2:]) + (0 if residual is None else residual)


linear_forward.outputs(lambda x, matrix, bias, residual, dtype, *_: _output(x, matrix, dtype))


@kernel("gemm", f"({_LAYER}, str activation, bool save, bool tf32, {_SECOND}) -> (Tensor y, Tensor? derivative)")
def linear_activation_forward(x: Tensor, matrix: Tensor, bias: MaybeTensor, activation: str, *rest: Any) -> Any:
    return ACTIVATIONS[activation](_affine(x, matrix, bias, *rest[2:]))


@linear_activation_forward.outputs
def _(x: Tensor, matrix: Tensor, bias: MaybeTensor, activation: str, save: bool, *_: Any) -> Any:
    return _output(x, matrix), _output(x, matrix) if save else None


@kernel(
    "gemm",
    "(Tensor x, Tensor gate, Tensor? gate_bias, Tensor up, Tensor? up_bias, str activation, bool save, bool tf32,"
    " Tensor? x2=None, Tensor? gate2=None, Tensor? up2=None) -> (Tensor y, Tensor? by_gate, Tensor? by_up)",
)
def linear_gate_forward(
    x: Tensor, gate: Tensor, gate_bias: MaybeTensor, up: Tensor, up_bias: MaybeTensor, activation: str, *rest: Any
) -> tuple[Tensor, ...]:
    """Also the derivatives of y by the results of the two layers."""
    value, derivative = ACTIVATIONS[activation](_affine(x, gate, gate_bias, *rest[2:4]))
    factor = _affine(x, up, up_bias, *rest[2::2])
    return value * factor, derivative * factor, value


@linear_gate_forward.outputs
def _(x: Tensor, gate: Tensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    save = rest[4]
    return _output(x, gate), _output(x, gate) if save else None, _output(x, gate) if save else None


@kernel(
    "gemm",
    f"({_LAYER}, Tensor cos, Tensor sin, SymInt heads, SymInt head_size, bool interleaved, bool tf32,"
    f" {_SECOND}) -> Tensor",
)
def linear_rope_forward(x: Tensor, matrix: Tensor, bias: MaybeTensor, cos: Tensor, sin: Tensor, *rest: Any) -> Tensor:
    """On [batch, length, width]. The first `heads` heads of the result are rotated."""
    heads, head_size, interleaved, _, *second = rest
    by_head = _affine(x, matrix, bias, *second).unflatten(2, (len(matrix) // head_size, head_size))
    return rope_op.body(by_head, cos, sin, heads, interleaved, False).flatten(2)


linear_rope_forward.outputs(lambda x, matrix, *_: _output(x, matrix))


def _parameter_gradients(grad: Tensor, x: MaybeTensor) -> tuple[MaybeTensor, Tensor]:
    tokens = math.prod(grad.shape[:-1])
    rows = widen(grad).reshape(tokens, grad.shape[-1])
    return None if x is None else rows.T @ widen(x).reshape(tokens, x.shape[-1]), rows.sum(0)


def _empty_parameter_gradients(grad: Tensor, x: Any, weight: MaybeDType, bias: MaybeDType) -> tuple[MaybeTensor, ...]:
    return (
        None if weight is None else grad.new_empty((grad.shape[-1], x.shape[-1]), dtype=weight),
        None if bias is None else grad.new_empty(grad.shape[-1], dtype=bias),
    )


# x is given for the weight's gradient, and the matrix for that of x.
_WGRAD = "Tensor grad, Tensor? x, ScalarType? weight_dtype, ScalarType? bias_dtype"
_BACKWARD = (
    f"{_WGRAD}, Tensor? matrix, Tensor? derivative, Tensor? second_derivative, Tensor? addend, bool tf32,"
    " Tensor? grad2=None, Tensor? matrix2=None)"
    " -> (Tensor? grad_x, Tensor? second_grad_x, Tensor? grad_weight, Tensor? grad_bias"
)


@kernel("gemm", f"({_BACKWARD})")
def linear_backward(grad: Tensor, x: MaybeTensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    """The gradient of x is added to the addend, or else multiplied by each derivative of the layer before."""
    (_, _, matrix, *derivatives, addend, _), second = rest[:7], rest[7:]
    grads_x: list[MaybeTensor] = [None, None]
    if matrix is not None:
        grad_x = widen(grad) @ widen(matrix) + (0 if addend is None else addend)
        if second and second[0] is not None:
            grad_x = grad_x + (widen(second[0]) @ widen(second[1])).reshape(grad_x.shape)
        grads_x = [grad_x if derivative is None else grad_x * derivative for derivative in derivatives]
    return *grads_x, *_parameter_gradients(grad, x)


@linear_backward.outputs
def _(grad: Tensor, x: MaybeTensor, weight_dtype: MaybeDType, bias_dtype: MaybeDType, *rest: Any) -> Any:
    matrix, _, second_derivative = rest[:3]
    return (
        None if matrix is None else _output(grad, matrix.T),
        None if matrix is None or second_derivative is None else _output(grad, matrix.T),
        *_empty_parameter_gradients(grad, x, weight_dtype, bias_dtype),
    )


@kernel("gemm", f"(Tensor(a!) total, {_BACKWARD})")
def linear_backward_accumulate(total: Tensor, *arguments: Any) -> tuple[MaybeTensor, ...]:
    """`linear_backward`, which adds the weight's gradient to `total`. `weight_dtype` is then None."""
    results = linear_backward.body(*arguments)
    total += results[2]
    return results


linear_backward_accumulate.outputs(lambda total, *arguments: linear_backward.allocate(*arguments))


@kernel(
    "gemm",
    f"({_WGRAD}, Tensor other_grad, Tensor? other_x, ScalarType? other_weight_dtype, ScalarType? other_bias_dtype,"
    " bool tf32) -> (Tensor? grad_weight, Tensor? grad_bias, Tensor? other_grad_weight, Tensor? other_grad_bias)",
)
def linear_wgrad_pair(*arguments: Any) -> tuple[MaybeTensor, ...]:
    """The parameters' gradients of two layers, whose products then share the GPU."""
    return *_parameter_gradients(*arguments[:2]), *_parameter_gradients(*arguments[4:6])


linear_wgrad_pair.outputs(lambda *of: (*_empty_parameter_gradients(*of[:4]), *_empty_parameter_gradients(*of[4:8])))


def _forward_flops(x: Tensor, matrix: Tensor, *_: Any) -> int:
    return 2 * x.numel() * matrix.shape[0]


def _backward_flops(grad: Tensor, x: MaybeTensor, _: Any, __: Any, matrix: MaybeTensor = None, *___: Any) -> int:
    return sum(2 * grad.numel() * operand.shape[-1] for operand in (x, matrix) if operand is not None)


linear_forward.cost = linear_activation_forward.cost = linear_rope_forward.cost = Cost(flops=_forward_flops)
linear_gate_forward.cost = Cost(flops=lambda *arguments: 2 * _forward_flops(*arguments))
linear_backward.cost = Cost(flops=_backward_flops)
linear_backward_accumulate.cost = Cost(flops=lambda total, *arguments: _backward_flops(*arguments), operand=1)
linear_wgrad_pair.cost = Cost(flops=lambda *of: _backward_flops(*of[:4]) + _backward_flops(*of[4:8]))
