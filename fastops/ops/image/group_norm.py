"""Group norm, with an optional activation after it."""

import numpy
import torch
from torch import Tensor

from fastops.ops.core.checks import check_choice, check_floats, check_mixable, check_shape, complaint, shape_error
from fastops.ops.core.copy import contiguous
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor, accumulator, result_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.memo import by_signature
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.layers import group_norm as layer

_OP = "group_norm"
_CUDA_KEEPS_CHANNELS_LAST = torch.__version__ >= "2.16"


@by_signature
def group_norm_options(
    x: Tensor,
    groups: int,
    weight: MaybeTensor,
    bias: MaybeTensor,
    eps: float,
    activation: str | None,
    out_dtype: MaybeDType,
) -> layer.Options:
    check_floats(_OP, input=x, weight=weight, bias=bias)
    if x.dim() < 2:
        raise shape_error(_OP, "input", x, "[batch, channels, ...]")
    if not isinstance(groups, int | numpy.integer | torch.SymInt):
        raise TypeError(complaint(_OP, "num_groups", repr(groups), "an integer"))
    if groups < 1 or x.shape[1] % groups != 0:
        raise ValueError(complaint(_OP, "num_groups", groups, f"a divisor of the input's {x.shape[1]} channels"))
    if x.numel() == groups:
        raise shape_error(_OP, "input", x, "more than one value for each group")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_shape(_OP, name, parameter, x.shape[1:2])
            check_mixable(_OP, f"the dtype of {name}", parameter.dtype, x.dtype)
    if activation is not None:
        check_choice(_OP, "activation", activation, ACTIVATIONS)
    dtype = out_dtype or result_dtype(_OP, x)
    if dtype not in (x.dtype, accumulator(x.dtype)):
        raise TypeError(complaint(_OP, "out_dtype", dtype, "the input's dtype, or float32 for a half type"))
    return layer.Options(int(groups), eps, activation or "none", dtype)


def in_order_of_torch(x: Tensor) -> Tensor:
    """In the layout that torch's group norm gives its result."""
    return x if _CUDA_KEEPS_CHANNELS_LAST or not x.is_cuda else contiguous(x)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.group_norm`; with the option, `activation(group_norm(input, ...))`.

    `activation` is "relu", "relu2", "gelu", "gelu_tanh" or "silu". Under autocast, `out_dtype=input.dtype` spares the
    float32 result. With either option a channels-last input gives such a result. Without them it does where torch's
    does: on the CPU, and on CUDA from torch 2.16.
    """
    options = group_norm_options(input, num_groups, weight, bias, eps, activation, out_dtype)
    x = input if activation or out_dtype else in_order_of_torch(input)
    return layer.group_norm(x, None, Parameters(weight, bias), options)
