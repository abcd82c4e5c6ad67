"""Convolutions in a row, each with its batch norm, its activation and perhaps an excitation, as one node of autograd.

In a ResNet the kernels are so short that calling the layers one by one would take the host longer than the GPU. A
compiler has no such cost, and is given the layers, since an op with a gradient may not update running statistics.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Node, Parameters, Wanted, wanted_after
from fastops.ops.core.memo import by_signature
from fastops.ops.image.batch_norm import check_batch_norm
from fastops.ops.image.batch_norm_kernels import batch_statistics
from fastops.ops.image.conv import conv_options
from fastops.ops.layers import batch_norm, conv, squeeze_excite


class Link(NamedTuple):
    """All of one convolution and its norm but the parameters."""

    geometry: tuple[Any, Any, Any, int]  # stride, padding, dilation and groups
    running: tuple[Tensor, Tensor, Tensor]  # mean, variance and the count of batches
    training: bool
    momentum: float | None
    eps: float
    activation: str | None
    excitation: squeeze_excite.Options | None = None  # not in the last link


class Options(NamedTuple):
    links: list[Link]
    forked: bool  # The result comes as two aliases, for two consumers.


@by_signature
def _checked(*arguments: Any) -> dict[int, conv.Options]:
    """The first chain with these arguments fills it in, as each link passes its checks."""
    return {}


def forward(
    x: Tensor, residual: MaybeTensor, weights: tuple[Any, ...], options: Options, wanted: Wanted | None
) -> tuple[Any, tuple[Any, ...]]:
    """The weights, and what is saved, are those of each layer in turn. The residual goes before the last activation."""
    links, layers, saved = options.links, iter(weights), list[Any]()
    parts = [part for link in links for part in (*link.geometry, *link.running[:2], link.training, *link[4:6])]
    checked = _checked(x, residual, *parts, *weights)
    last, dtype, flow = links[-1], x.dtype, wanted and Wanted(wanted.input)
    for place, link in enumerate(links):
        geometry, running, training, momentum, eps, activation, excitation = link
        filters, affine, addend = next(layers), next(layers), residual if link is last else None
        settings = checked.get(place) or conv_options(x, *filters, 2, training, *geometry, None)
        (z, *moments), saved_conv = conv.forward(x, None, filters, settings, flow)
        if place not in checked:
            check_batch_norm(z, addend, training, eps, activation, *running[:2], *affine)
            checked[place] = settings
        statistics = running[:2]
        if training:
            statistics = batch_statistics(z, moments[0] if moments else None, *running, momentum)
        flow = wanted_after(flow, filters, dtype)
        normalization = batch_norm.Options(*statistics, eps, activation or "none", training)
        x, saved_norm = batch_norm.forward(z, addend, affine, normalization, flow)
        saved.append(saved_conv if flow and flow.input else None)
        flow = wanted_after(flow, affine, dtype)
        saved.append(saved_norm if link is last or (flow and flow.input) else None)
        saved_excitation = None
        if excitation:
            pair = squeeze_excite.Weights(next(layers), next(layers))
            x, saved_excitation = squeeze_excite.forward(x, None, pair, excitation, flow)
            flow = wanted_after(wanted_after(flow, pair[0], dtype), pair[1], dtype)
        saved.append(saved_excitation)
    return (x, x.detach()) if options.forked else x, tuple(saved)


def backward(saved: tuple[Any, ...], *grads: MaybeTensor) -> tuple[MaybeTensor, MaybeTensor, list[Parameters]]:
    grad_residual = None
    weights: list[Parameters] = []
    for place in range(len(saved) - 3, -1, -3):
        if saved[place + 2] is not None:
            excited = squeeze_excite.backward(saved[place + 2], *grads)
            weights += excited.weights[::-1]
            grads = (excited.input,)
        norm = batch_norm.backward(saved[place + 1], *grads)
        filters = conv.backward(saved[place], norm.input)
        if not weights:
            grad_residual = norm.residual
        weights += (norm.weights, filters.weights)
        grads = (filters.input,)
    return grads[0], grad_residual, weights[::-1]


def _retrace(saved: tuple[Any, ...], weights: tuple[Parameters, ...], options: Options, wanted: Wanted) -> Any:
    """With forward's statistics, so that the running ones are not updated twice."""
    again: list[Any] = []
    x, layers = None, iter(weights)
    for place, link in enumerate(options.links):
        (saved_conv, saved_norm, saved_excitation), filters, affine = saved[3 * place :][:3], next(layers), next(layers)
        if saved_conv is not None:  # Otherwise nothing up to here has a gradient.
            saved_conv = saved_conv if x is None else saved_conv._replace(input=x)
            (z,) = conv.convolution(saved_conv.input, None, filters, conv.Options(False, *saved_conv.options))
            saved_norm = saved_norm._replace(input=z)
        if saved_norm is not None and link is not options.links[-1]:
            normalization = batch_norm.Options(saved_norm.mean, saved_norm.variance, *saved_norm.options)
            x = batch_norm.batch_norm(saved_norm.input, None, affine, normalization)
        if link.excitation:
            flow, pair = Wanted(None if x is None else x.dtype), squeeze_excite.Weights(next(layers), next(layers))
            x = saved_excitation.input if x is None else x
            x, saved_excitation = squeeze_excite.forward(x, None, pair, link.excitation, flow)
        again += (saved_conv, saved_norm, saved_excitation)
    return again


conv_chain = Node("conv_chain", forward, backward, retrace=_retrace)
