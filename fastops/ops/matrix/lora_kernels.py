"""The adapters of one product, as one pair of padded matrices, and the products of their backward.

Adapter i has its A in the rows from `first_ranks[i]` on. Its B, times its scale, is in those columns, and in the rows
from `first_rows[i]` on. The rest is zero.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import MaybeTensor, widen
from fastops.ops.core.registry import kernel

_OF_B = "Tensor[] b, float[] scales, SymInt[] first_rows, SymInt[] first_ranks"


@kernel("lora", f"(Tensor[] a, {_OF_B}, SymInt rows, SymInt rank, ScalarType dtype) -> (Tensor a, Tensor b)")
def lora_pack(a: list[Tensor], b: list[Tensor], *rest: Any) -> tuple[Any, Any]:
    scales, first_rows, first_ranks, rows, rank, _ = rest
    packed_a: Any = 0
    packed_b: Any = 0
    for of_a, of_b, scale, row, first in zip(a, b, scales, first_rows, first_ranks, strict=True):
        ranks = (first, rank - first - len(of_a))
        packed_a = packed_a + pad(widen(of_a), (0, 0, *ranks))
        packed_b = packed_b + pad(scale * widen(of_b), (*ranks, row, rows - row - len(of_b)))
    return packed_a, packed_b


@lora_pack.outputs
def _(a: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    rows, rank, dtype = rest[-3:]
    return a[0].new_empty((rank, a[0].shape[1]), dtype=dtype), a[0].new_empty((rows, rank), dtype=dtype)


def _rows(x: Tensor) -> Tensor:
    return widen(x).reshape(x.shape[:-1].numel(), x.shape[-1])


def _gradients_like(matrices: list[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in matrices]


@kernel("lora", f"(Tensor grad, Tensor? packed_b, Tensor? low, {_OF_B}, bool tf32) -> Tensor[]")
def lora_backward(grad: Tensor, packed_b: MaybeTensor, low: MaybeTensor, b: list[Tensor], *rest: Any) -> list[Tensor]:
    """The gradient of `low` if `packed_b` is given, and then of each B if `low` is. `b` gives shapes and dtypes."""
    grad_low: Any = 0
    grads_b = []
    for (rows, rank), scale, first_row, first in zip([each.shape for each in b], *rest[:3], strict=True):
        band, ranks = widen(grad[..., first_row : first_row + rows]), slice(first, first + rank)
        if packed_b is not None:
            own = band @ widen(packed_b[first_row : first_row + rows, ranks])
            grad_low = grad_low + pad(own, (first, packed_b.shape[1] - ranks.stop))
        if low is not None:
            grads_b.append(scale * (_rows(band).t() @ _rows(low[..., ranks])))
    return ([] if packed_b is None else [grad_low]) + grads_b


@lora_backward.outputs
def _(grad: Tensor, packed_b: MaybeTensor, low: MaybeTensor, b: list[Tensor], *rest: Any) -> list[Tensor]:
    grad_low = [] if packed_b is None else [grad.new_empty((*grad.shape[:-1], packed_b.shape[1]))]
    return grad_low + _gradients_like([] if low is None else b)


def _backward_flops(grad: Tensor, packed_b: MaybeTensor, low: MaybeTensor, b: list[Tensor], *rest: Any) -> int:
    return 2 * ((packed_b is not None) + (low is not None)) * grad.shape[:-1].numel() * sum(each.numel() for each in b)


lora_backward.cost = Cost(flops=_backward_flops, argument_bytes=lambda *arguments: bytes_of(*arguments[:3]))


@kernel("lora", "(Tensor x, Tensor grad_low, Tensor[] a, SymInt[] first_ranks, bool tf32) -> Tensor[]")
def lora_wgrad(x: Tensor, grad_low: Tensor, a: list[Tensor], first_ranks: list[int], tf32: bool) -> list[Tensor]:
    """The gradient of each A. `a` gives shapes and dtypes."""
    columns = [grad_low[..., first : first + len(each)] for each, first in zip(a, first_ranks, strict=True)]
    return [_rows(each).t() @ _rows(x) for each in columns]


lora_wgrad.outputs(lambda x, grad_low, a, *_: _gradients_like(a))
lora_wgrad.cost = Cost(
    flops=lambda x, grad_low, a, *_: 2 * x.shape[:-1].numel() * sum(each.numel() for each in a),
    argument_bytes=lambda x, grad_low, *_: bytes_of(x, grad_low),
)
