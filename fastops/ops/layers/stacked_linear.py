"""Linear layers that share an input, as one product, perhaps with RoPE in its epilogue.

Backward stacks the weights again, which is cheaper than keeping the stack.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Node, Parameters, Wanted
from fastops.ops.layers import linear, linear_rope
from fastops.ops.layers.weight import stack, stacked_matrix, unstack


class Saved(NamedTuple):
    product: linear_rope.Saved
    matrices: tuple[MaybeTensor, ...] | None  # for the input's gradient
    sizes: list[int]

    @property
    def input(self) -> MaybeTensor:
        return self.product.input


def forward(
    x: Tensor,
    layers: Sequence[Parameters],
    rope: linear_rope.Rope,
    wanted: Wanted | None,
    *,
    keeps_input: bool = True,
    scale: MaybeTensor = None,
) -> tuple[Tensor, Saved]:
    y, product = linear_rope.forward(x, stack(layers, x.dtype), rope, wanted, keeps_input=keeps_input, scale=scale)
    if wanted:
        product = linear_rope.Saved(linear.Saved(product.input, None, *product.linear[2:]), product.rope)
    matrices = tuple([layer.weight for layer in layers])
    sizes = [matrix.shape[0] for matrix in matrices if matrix is not None]
    return y, Saved(product, matrices if wanted and wanted.input else None, sizes)


def backward(saved: Saved, grad: MaybeTensor, *, defer: bool = False) -> linear.Gradients:
    """The parameters' gradients are those of the stack, until `resolve`."""
    layer, rope = saved.product
    if saved.matrices is not None and grad is not None:
        layer = layer._replace(matrix=stacked_matrix(saved.matrices, layer.dtype))
    return linear_rope.backward(linear_rope.Saved(layer, rope), grad, defer=defer)


def resolve(saved: Saved, gradients: linear.Gradients, x: MaybeTensor = None) -> list[Parameters]:
    return unstack(linear.resolve(gradients.weights, x), saved.sizes)


def _backward(saved: Saved, grad: MaybeTensor) -> tuple[MaybeTensor, None, list[Parameters]]:
    gradients = backward(saved, grad)
    return gradients.input, None, resolve(saved, gradients)


stacked_linear = Node("stacked_linear", lambda x, unused, *rest: forward(x, *rest), _backward)
