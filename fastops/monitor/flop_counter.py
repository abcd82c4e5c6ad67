"""Gives the ops' FLOPs to torch's FlopCounterMode."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import fastops.functional  # noqa: F401  (defines the ops)
from fastops.ops.core.registry import OPERATORS, Operator


def _without_data(value: Any) -> Any:
    """Symbolic sizes become their current values, so that counting puts no guard on a compiled graph."""
    if isinstance(value, Tensor):
        sizes, strides = _without_data(list(value.shape)), _without_data(list(value.stride()))
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return [_without_data(item) for item in value]
    return value.node.hint or 0 if isinstance(value, torch.SymInt) else value


def _flops(operator: Operator, *arguments: Any, out_val: Any = None) -> int:
    if operator.cost.flops:
        return operator.cost.flops(*_without_data(arguments))
    # The mode does not look inside a composite, so a second one counts a dry run of its body.
    with FlopCounterMode(display=False) as inner:
        operator.body(*_without_data(arguments))
    return inner.get_total_flops()


def register() -> None:
    for operator in OPERATORS.values():
        if operator.cost.flops or not operator.family:
            register_flop_formula(operator.op.overloadpacket, get_raw=True)(partial(_flops, operator))
