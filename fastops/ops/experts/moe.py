"""The expert layer."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastops.ops.core.checks import (
    check_choice,
    check_dtype,
    check_floats,
    check_indices,
    check_shape,
    complaint,
    shape_error,
)
from fastops.ops.core.copy import as_rows, to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator, matmul_dtype
from fastops.ops.core.layer import Parameters
from fastops.ops.core.memo import by_signature
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.experts.gate import Gate
from fastops.ops.experts.routing import route
from fastops.ops.layers import experts as layer

_OP = "moe"
_NO_GATE = Gate("none")


def _check_experts(name: str, weight: Tensor, bias: MaybeTensor, dtype: torch.dtype) -> None:
    check_shape(_OP, f"b_{name}", bias, weight.shape[:2])
    for kind, tensor in (("w", weight), ("b", bias)):
        if tensor is not None:
            check_dtype(_OP, f"{kind}_{name}", matmul_dtype(tensor), dtype)


@by_signature
def _check(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    ids: Tensor,
    weights: Tensor,
    b_gate_up: MaybeTensor,
    b_down: MaybeTensor,
    is_gated: bool,
) -> torch.dtype:
    """Returns the dtype of the products."""
    check_floats(
        _OP, 4, x=x, w_gate_up=w_gate_up, w_down=w_down, expert_weights=weights, b_gate_up=b_gate_up, b_down=b_down
    )
    check_indices(_OP, "expert_ids", ids, x.device)
    if x.dim() == 0:
        raise shape_error(_OP, "x", x, "[..., features]")
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise shape_error(_OP, "expert_ids", ids, f"k ids for each of {tuple(x.shape[:-1])} tokens")
    check_shape(_OP, "expert_weights", weights, ids.shape)
    if w_gate_up.dim() != 3 or w_gate_up.shape[2] != x.shape[-1] or (is_gated and w_gate_up.shape[1] % 2 != 0):
        raise shape_error(_OP, "w_gate_up", w_gate_up, f"[experts, 2 * hidden, {x.shape[-1]}]")
    experts, hidden = w_gate_up.shape[0], w_gate_up.shape[1] // 2
    if w_down.dim() != 3 or w_down.shape[0] != experts or (is_gated and w_down.shape[2] != hidden):
        raise shape_error(_OP, "w_down", w_down, f"[{experts}, out_features, {hidden if is_gated else 'hidden'}]")
    dtype = matmul_dtype(x)
    _check_experts("gate_up", w_gate_up, b_gate_up, dtype)
    _check_experts("down", w_down, b_down, dtype)
    if accumulator(weights.dtype) != accumulator(dtype):
        accepted = "float64, like the input's" if dtype == torch.float64 else "float16, bfloat16 or float32"
        raise TypeError(complaint(_OP, "the dtype of expert_weights", weights.dtype, accepted))
    return dtype


def _gate(activation: object, interleaved: bool, alpha: float, limit: float | None, up_offset: float) -> Gate:
    if callable(activation):
        if interleaved or alpha != 1 or limit is not None or up_offset != 0:
            accepted = "a name, since interleaved, alpha, limit or up_offset is set"
            raise ValueError(complaint(_OP, "activation", "a function", accepted))
        return _NO_GATE
    check_choice(_OP, "activation", activation, ACTIVATIONS)
    if not 0 < alpha < math.inf:
        raise ValueError(complaint(_OP, "alpha", alpha, "a positive number"))
    if limit is not None and not limit >= 0:
        raise ValueError(complaint(_OP, "limit", limit, "None, or a number that is not negative"))
    layout, limit = "interleaved" if interleaved else "halves", None if limit is None else float(limit)
    return Gate(layout, str(activation), float(alpha), limit, float(up_offset))


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    b_gate_up: MaybeTensor = None,
    b_down: MaybeTensor = None,
    activation: str | Callable[[Tensor], Tensor] = "silu",
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """Each token's sum over its k experts of `weight * linear(activation(gate) * up, w_down[id], b_down[id])`.

    `x` is [..., features], and `expert_ids` and `expert_weights` are [..., k]. `w_gate_up` is [experts, 2 * hidden,
    features] and `w_down` is [experts, out_features, hidden]; either may be a transposed view. `gate` and `up` are the
    halves of `linear(x, w_gate_up[id], b_gate_up[id])`, or if `interleaved` its even and odd columns.

    In full, the gate is `activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + up_offset)`.
    `activation` may also be a function, which makes each row of hidden values from a whole row of the first product.

    An id equal to the number of experts marks a remote one, as does a larger id whose weight is 0. It adds nothing.
    """
    gate = _gate(activation, interleaved, alpha, limit, up_offset)
    dtype = _check(x, w_gate_up, w_down, expert_ids, expert_weights, b_gate_up, b_down, not callable(activation))
    tokens, weights = to_dtype(as_rows(x), dtype), as_rows(expert_weights)
    ids = as_rows(expert_ids)
    options = layer.Options(ids, route(ids, weights, w_gate_up.shape[0]), gate)
    up, down = Parameters(w_gate_up, b_gate_up), Parameters(w_down, b_down)
    if callable(activation):
        hidden = activation(layer.expert_up(tokens, None, up, options.routing))
        check_floats(_OP, **{"the result of activation": hidden})
        check_shape(_OP, "the result of activation", hidden, (ids.numel(), w_down.shape[2]))
        y = layer.expert_down(to_dtype(hidden, dtype), weights, down, options)
    else:
        y = layer.experts(tokens, weights, layer.Weights(up, down), options)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])
