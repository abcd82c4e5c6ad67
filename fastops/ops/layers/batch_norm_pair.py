"""`relu(batch_norm(x) + batch_norm(shortcut))`, with statistics that have been taken already."""

from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import Parameters, Wanted
from fastops.ops.image.batch_norm_kernels import batch_norm_pair_backward, batch_norm_pair_forward
from fastops.ops.layers import batch_norm


class Norm(NamedTuple):
    """One of the two, as the kernels take it."""

    input: Tensor
    weight: MaybeTensor
    bias: MaybeTensor
    mean: Tensor
    variance: Tensor
    eps: float
    training: bool

    @classmethod
    def of(cls, x: Tensor, parameters: Parameters, options: batch_norm.Options) -> "Norm":
        return cls(x, parameters.weight, parameters.bias, options.mean, options.variance, options.eps, options.training)


class Saved(NamedTuple):
    main: Norm
    shortcut: Norm
    wanted: list[Any]


class Gradients(NamedTuple):
    input: MaybeTensor
    shortcut: MaybeTensor
    weights: Parameters
    shortcut_weights: Parameters


def forward(main: Norm, shortcut: Norm, wanted: Wanted | None) -> tuple[Tensor, Any]:
    y = batch_norm_pair_forward(*main, *shortcut)
    if wanted is None:
        return y, None
    asked = []
    for norm, dtype in zip((main, shortcut), wanted, strict=True):
        asked += [dtype is not None, trained_dtype(norm.weight), trained_dtype(norm.bias)]
    return y, Saved(main, shortcut, asked)


def backward(saved: Saved, grad: MaybeTensor, other_grad: MaybeTensor = None) -> Gradients:
    """As for one norm, the kernel adds the gradients of two consumers."""
    grads = (other_grad, None) if grad is None else (grad, other_grad)
    found = batch_norm_pair_backward(*grads, *saved.main, *saved.shortcut, *saved.wanted)
    return Gradients(found[0], found[3], Parameters(*found[1:3]), Parameters(*found[4:]))
