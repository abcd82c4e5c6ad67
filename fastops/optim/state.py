"""The keys of a parameter's state, and the conversion of Adam's moments to and from 8 bits."""

import math
from typing import Any

import torch
from torch import Tensor

from fastops.ops import rounding
from fastops.ops.core.checks import complaint
from fastops.optim import shards

State = dict[str, Any]

STEP, MASTER = "step", "master_weight"
# 8-bit moments have keys of their own, so that no other optimizer takes their codes for values.
QUANTIZED = {key: key + "_8bit" for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")}
# Their blocks follow the parameter's memory, whose order is kept under this key unless it is row by row.
ORDER = "dim_order"


def order_of(parameter: Tensor) -> rounding.Order:
    return rounding.memory_order(shards.local(parameter))


def quantized_shape(parameter: Tensor) -> tuple[int, int]:
    """A row for each shard."""
    return shards.count(parameter), rounding.quantized_bytes(math.prod(shards.largest_shape(parameter)))


def quantized_zeros(parameter: Tensor) -> Tensor:
    row = shards.local(parameter).new_zeros((1, quantized_shape(parameter)[1]), dtype=torch.uint8)
    return shards.stacked(row, parameter)


def check_quantized(op: str, state: State, parameter: Tensor) -> None:
    for key in state.keys() & QUANTIZED.values():
        form, wanted = (state[key].dtype, tuple(state[key].shape)), (torch.uint8, quantized_shape(parameter))
        if form != wanted:
            accepted = f"{wanted}: 8-bit state fits only a parameter of the same size, in as many shards"
            raise ValueError(complaint(op, f"the saved {key}", form, accepted))


@torch.no_grad()
def convert_moments(state: State, parameter: Tensor, dtype: torch.dtype) -> None:
    """To full precision in `dtype`, or for uint8 to 8 bits in the parameter's present order."""
    is_quantized, order, mine = dtype == torch.uint8, order_of(parameter), shards.local(parameter)
    saved_order = tuple(state[ORDER]) if ORDER in state else None
    converted = {}  # Nothing is dropped until all is made, in case memory runs out.
    for key, quantized_key in QUANTIZED.items():
        is_signed = key == "exp_avg"
        if quantized_key in state and not (is_quantized and order == saved_order):
            flat = rounding.dequantize(shards.local(state[quantized_key]), mine.numel(), is_signed)
            values = rounding.unflatten(flat, mine.shape, saved_order)
        elif key in state and is_quantized:
            values = shards.local(state[key])
        else:
            continue
        if is_quantized:
            converted[key] = quantized_zeros(parameter)
            flat = rounding.flatten(values, order)
            rounding.quantize_into(shards.local(converted[key]), flat, rounding.NEAREST, is_signed)
        else:
            converted[key] = torch.zeros_like(parameter, dtype=dtype)
            shards.local(converted[key]).copy_(values)
    for key, moment in converted.items():
        state.pop(key if is_quantized else QUANTIZED[key], None)
        state[QUANTIZED[key] if is_quantized else key] = moment
    state.pop(ORDER, None)
    if is_quantized and order is not None:
        state[ORDER] = order
