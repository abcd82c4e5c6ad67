"""Fuses the linear layers of a Sequential with their activations, as in a hand-written MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import is_plain, may_fuse, parameters_of
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.recipes import recipe_of
from fastops.ops.layers.mlp import Weights
from fastops.ops.matrix.mlp import mlp_of
from fastops.patching.layers import STOCK_ACTIVATIONS, activation_name, activation_part, kind_of


def is_activated_linear(first: Any, second: Any) -> bool:
    return isinstance(first, torch.nn.Linear) and isinstance(second, STOCK_ACTIVATIONS)


def takes(layer: Any, width: int, dtype: torch.dtype) -> bool:
    """Otherwise it is called, to broadcast or to raise as it always has."""
    weight, bias = parameters_of(layer)
    if weight is None or weight.dim() != 2 or weight.shape[1] != width or matmul_dtype(weight) != dtype:
        return False
    return bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype)


def run_linears(owner: torch.nn.Module, layers: Sequence[Any], x: Any) -> tuple[Tensor, int] | None:
    """Runs two or three of three layers as one op, and says how many."""
    up, act, down = layers
    if kind_of(up) is not nn.Linear or not (activation := activation_name(act)) or not (is_plain(x) and x.dim()):
        return None
    dtype = matmul_dtype(x)
    if not (may_fuse(owner, [(up, nn.Linear), activation_part(act)]) and takes(up, x.shape[-1], dtype)):
        return None
    first: Any = parameters_of(up)
    if kind_of(down) is nn.Linear and may_fuse(owner, [(down, nn.Linear)]) and takes(down, len(first.weight), dtype):
        return mlp_of(x, Weights(None, first, parameters_of(down)), activation), 3
    return F.linear(x, *first, activation=activation, float8=recipe_of(first)), 2
