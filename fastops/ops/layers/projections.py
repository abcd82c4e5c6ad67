"""Linear layers that share an input, as a product each, for results that are to be contiguous.

Each product adds to the input's gradient in its epilogue. So does the residual, by the alias that is the last output.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Node, Parameters, Wanted
from fastops.ops.layers import linear
from fastops.ops.layers.weight import prepare_all, quantize


class Saved(NamedTuple):
    input: MaybeTensor
    layers: tuple[linear.Saved, ...]


def forward(
    x: Tensor, unused: MaybeTensor, layers: Sequence[Parameters], options: None, wanted: Wanted | None
) -> tuple[tuple[Tensor, ...], Saved]:
    weights = quantize(x, prepare_all(layers, x.dtype), wanted)
    results = [linear.forward(x, None, weight, x.dtype, wanted) for weight in weights]
    kept = x if any([weight.keeps_input for weight in weights]) else None
    return (*[y for y, _ in results], x.detach()), Saved(kept, tuple([saved for _, saved in results]))


def backward(saved: Saved, *grads: MaybeTensor) -> tuple[MaybeTensor, None, list[Any]]:
    grad_x, layers = grads[-1], []
    for layer, grad in zip(saved.layers, grads, strict=False):
        gradients = linear.backward(layer, grad, addend=grad_x)
        grad_x = grad_x if gradients.input is None else gradients.input
        layers.append(gradients.weights)
    return grad_x, None, layers


projections = Node("projections", forward, backward)
