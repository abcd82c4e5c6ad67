"""The kernels of FP8 layers: the cast to e4m3, a norm that prepares it, and x @ matrix.T with each epilogue.

An operand is its values, whose rows are padded with zeros to a multiple of 128, and their scales: one for each row, or
one for all. A product may add that of a second, 16-bit pair, as LoRA's does. Its sums are promoted to float32 after
every `interval` terms, or never for 0; a plain implementation sums in float32 throughout.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.cost import Cost
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor
from fastops.ops.core.layout import maybe_empty
from fastops.ops.core.registry import kernel
from fastops.ops.matrix import linear_kernels as wide
from fastops.ops.rows.norm_kernels import layer_norm_forward, rms_norm_forward

E4M3, DEPTH = torch.float8_e4m3fn, 128
_LARGEST, _PARTIAL_SCALES = 448, 512


def _padded(length: int) -> int:
    return (length + DEPTH - 1) // DEPTH * DEPTH


def _scales(rows: Tensor, rowwise: bool = False) -> Tensor:
    """The least powers of two that bring the values within 448. They are 0 for zeros, and NaN unless all are finite."""
    sizes = (rows if rowwise else rows.reshape(1, -1)).float().abs()
    amax = torch.nn.functional.pad(sizes, (0, 1)).amax(-1)  # A row may be empty.
    exponents = ((amax.view(torch.int32) + 0x1FFFFF) >> 23) - 8  # 448 is 1.75 * 2^8.
    return torch.where(amax.isfinite(), (exponents.clamp(min=0) << 23).view(torch.float32), torch.nan)


def _cast(rows: Tensor, scale: MaybeTensor, rowwise: bool) -> tuple[Tensor, Tensor]:
    scales = _scales(rows, rowwise) if scale is None else scale.amax(0, keepdim=True)
    scaled = rows.float() * torch.where(scales == 0, 2.0**127, 1 / scales)[:, None]
    padded = torch.nn.functional.pad(scaled, (0, _padded(rows.shape[1]) - rows.shape[1]))
    return padded.clamp(-_LARGEST, _LARGEST).to(E4M3), scales


@kernel(
    "float8",
    "(Tensor x, Tensor? scale, bool rowwise, bool straight, bool transposed, ScalarType? sum_dtype)"
    " -> (Tensor? values, Tensor? scales, Tensor? transposed_values, Tensor? transposed_scales, Tensor? sums)",
)
def float8_quantize(x: Tensor, scale: MaybeTensor, rowwise: bool, straight: bool, transposed: bool, _: Any) -> Any:
    """x as it lies, its rows transposed, and their sum. The largest of `scale` is its tensorwise scale, if known."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    values, scales = _cast(rows, scale, rowwise) if straight else (None, None)
    values = None if values is None else values.view(*x.shape[:-1], values.shape[1])
    return values, scales, *(_cast(rows.T, scale, rowwise) if transposed else (None, None)), rows.float().sum(0)


@float8_quantize.outputs
def _(x: Tensor, scale: MaybeTensor, rowwise: bool, straight: bool, transposed: bool, sum_dtype: MaybeDType) -> Any:
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    return (
        maybe_empty(x, (*x.shape[:-1], _padded(cols)), E4M3 if straight else None),
        maybe_empty(x, (rows if rowwise else 1,), torch.float32 if straight else None),
        maybe_empty(x, (cols, _padded(rows)), E4M3 if transposed else None),
        maybe_empty(x, (cols if rowwise else 1,), torch.float32 if transposed else None),
        maybe_empty(x, (cols,), sum_dtype),
    )


@kernel(
    "float8",
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, str casting, ScalarType dtype,"
    " bool centered) -> (Tensor y, Tensor? summed, Tensor mean_rstd, Tensor scales)",
)
def float8_norm(*arguments: Any) -> tuple[Tensor, ...]:
    """LayerNorm or RMSNorm. The largest of `scales` is the tensorwise scale of y."""
    y, *rest = (layer_norm_forward if arguments[7] else rms_norm_forward).body(*arguments[:7])
    return y, *rest, _scales(y.to(arguments[6]))


@float8_norm.outputs
def _(x: Tensor, *rest: Any) -> Any:
    return *rms_norm_forward.allocate(x, *rest[:6]), x.new_empty(_PARTIAL_SCALES, dtype=torch.float32)


_OPERANDS = "Tensor x, Tensor x_scales, Tensor matrix, Tensor matrix_scales, Tensor? x2, Tensor? matrix2"
_ACTIVATED = f"{_OPERANDS}, ScalarType dtype, Tensor? bias, str activation, bool save, bool measure"


def dequantized(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * (scales if scales.numel() == 1 else scales.view(*values.shape[:-1], 1))


def _operands(arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    return dequantized(*arguments[:2]), dequantized(*arguments[2:4])


def _output(arguments: tuple[Any, ...], is_wanted: bool = True) -> MaybeTensor:
    x, _, matrix, _, _, _, dtype = arguments[:7]
    return maybe_empty(x, (*x.shape[:-1], matrix.shape[0]), dtype if is_wanted else None)


def _scale(arguments: tuple[Any, ...], is_wanted: bool) -> MaybeTensor:
    return maybe_empty(arguments[0], (1,), torch.float32 if is_wanted else None)


@kernel("float8", f"({_OPERANDS}, ScalarType dtype, int interval, Tensor? bias, Tensor? residual) -> Tensor")
def float8_linear(*arguments: Any) -> Tensor:
    x2, matrix2, dtype, _, bias, residual = arguments[4:]
    return wide.linear_forward.body(*_operands(arguments), bias, residual, dtype, False, x2, matrix2)


float8_linear.outputs(lambda *arguments: _output(arguments))


@kernel("float8", f"({_OPERANDS}, Tensor(a!) total, int interval) -> ()")
def float8_linear_accumulate(*arguments: Any) -> None:
    arguments[6].add_(float8_linear.body(*arguments, None, None))


@kernel("float8", f"({_ACTIVATED}) -> (Tensor y, Tensor? scale, Tensor? derivative)")
def float8_linear_activation(*arguments: Any) -> tuple[Tensor, ...]:
    """With `measure`, also the tensorwise scale of y."""
    x2, matrix2, dtype, bias, activation, save, _ = arguments[4:]
    y, derivative = wide.linear_activation_forward.body(
        *_operands(arguments), bias, activation, save, False, x2, matrix2
    )
    return y, _scales(y.to(dtype)), derivative


float8_linear_activation.outputs(lambda *of: (_output(of), _scale(of, of[10]), _output(of, of[9])))


@kernel(
    "float8",
    f"({_ACTIVATED}, Tensor up, Tensor up_scales, Tensor? up2, Tensor? up_bias)"
    " -> (Tensor y, Tensor? scale, Tensor? by_gate, Tensor? by_up)",
)
def float8_linear_gate(*arguments: Any) -> tuple[Tensor, ...]:
    x2, gate2, dtype, bias, activation, save, _, up, up_scales, up2, up_bias = arguments[4:]
    layers = (*_operands(arguments), bias, dequantized(up, up_scales), up_bias)
    y, *derivatives = wide.linear_gate_forward.body(*layers, activation, save, False, x2, gate2, up2)
    return y, _scales(y.to(dtype)), *derivatives


float8_linear_gate.outputs(lambda *of: (*float8_linear_activation.allocate(*of), _output(of, of[9])))


@kernel(
    "float8",
    f"({_OPERANDS}, ScalarType dtype, Tensor? bias, Tensor cos, Tensor sin, SymInt heads, SymInt head_size,"
    " bool interleaved) -> Tensor",
)
def float8_linear_rope(*arguments: Any) -> Tensor:
    return wide.linear_rope_forward.body(*_operands(arguments), *arguments[7:], False, *arguments[4:6])


float8_linear_rope.outputs(lambda *arguments: _output(arguments))


@kernel(
    "float8",
    f"({_OPERANDS}, ScalarType dtype, int interval, Tensor derivative, Tensor? second_derivative, bool measure)"
    " -> (Tensor y, Tensor? scale, Tensor? second_y, Tensor? second_scale)",
)
def float8_linear_derivatives(*arguments: Any) -> tuple[MaybeTensor, ...]:
    """The product times each derivative: the gradients before an activation or a gate."""
    z, dtype = float8_linear.body(*arguments[:8], None, None), arguments[6]
    first, second = [z if derivative is None else z * derivative for derivative in arguments[8:10]]
    return first, _scales(first.to(dtype)), second, _scales(second.to(dtype))


@float8_linear_derivatives.outputs
def _(*of: Any) -> tuple[MaybeTensor, ...]:
    has_second, measure = of[9] is not None, of[10]
    return _output(of), _scale(of, measure), _output(of, has_second), _scale(of, measure and has_second)


def _flops(x: Tensor, x_scales: Tensor, matrix: Tensor, *_: Any) -> int:
    return 2 * x.numel() * matrix.shape[0]


float8_linear.cost = float8_linear_accumulate.cost = float8_linear_activation.cost = Cost(flops=_flops)
float8_linear_rope.cost = float8_linear_derivatives.cost = Cost(flops=_flops)
float8_linear_gate.cost = Cost(flops=lambda *arguments: 2 * _flops(*arguments))
