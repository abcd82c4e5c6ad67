"""Dropout inside a block. Its backward is its forward, since both draw the mask from the seed."""

from typing import Any, NamedTuple

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.elementwise.dropout import dropout_op


class Dropout(NamedTuple):
    seed: MaybeTensor = None  # Without one, nothing is dropped.
    p: float = 0.0


def forward(x: Any, options: Dropout) -> tuple[Any, Dropout | None]:
    return (x, None) if options.seed is None else (dropout_op(x, *options), options)


def backward(saved: Dropout | None, grad: MaybeTensor) -> Any:
    return grad if saved is None or grad is None else dropout_op(grad, *saved)
