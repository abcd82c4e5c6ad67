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
from fastops.ops.layers import batch_norm, batch_norm_pair, conv, pooled_batch_norm, squeeze_excite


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
    # One of these may end a chain whose last activation is ReLU:
    shortcut: Link | None = None  # The residual goes through it first.
    pool: pooled_batch_norm.Pool | None = None  # with no residual


@by_signature
def _checked(*arguments: Any) -> dict[int, conv.Options]:
    """The first chain with these arguments fills it in, as each link passes its checks."""
    return {}


def _convolve(
    x: Tensor,
    addend: MaybeTensor,
    layers: tuple[Any, ...],
    link: Link,
    wanted: Wanted | None,
    checked: dict[int, conv.Options],
    place: int,
) -> tuple[Tensor, batch_norm.Options, conv.Saved | None, Wanted | None]:
    """A link's convolution and its statistics. The last result is what its norm's backward is to give."""
    (filters, affine), (geometry, running, training, momentum, eps, activation, _) = layers, link
    settings = checked.get(place) or conv_options(x, *filters, 2, training, *geometry, None)
    (z, *moments), saved = conv.forward(x, None, filters, settings, wanted)
    if place not in checked:
        check_batch_norm(z, addend, training, eps, activation, *running[:2], *affine)
        checked[place] = settings
    mean, variance = running[:2]
    if training:
        mean, variance = batch_statistics(z, moments[0] if moments else None, *running, momentum)
    flow = wanted_after(wanted, filters, x.dtype)
    options = batch_norm.Options(mean, variance, eps, activation or "none", training)
    return z, options, saved if flow and flow.input else None, flow


def forward(
    x: Tensor, residual: MaybeTensor, weights: tuple[Any, ...], options: Options, wanted: Wanted | None
) -> tuple[Any, tuple[Any, ...]]:
    """The weights, and what is saved, are those of each layer in turn, with the shortcut's last. The residual goes
    before the last activation.
    """
    (links, forked, shortcut, pool), layers, saved = options, iter(weights), list[Any]()
    every_link = [*links, shortcut] if shortcut else links
    parts = [part for link in every_link for part in (*link.geometry, *link.running[:2], link.training, *link[4:6])]
    checked, saved_shortcut = _checked(x, residual, *parts, *weights), None
    if shortcut and residual is not None:
        residual, of_shortcut, saved_shortcut, to_shortcut = _convolve(
            residual, None, weights[-2:], shortcut, wanted and Wanted(wanted.addend), checked, len(links)
        )
        second = batch_norm_pair.Norm.of(residual, weights[-1], of_shortcut)
    last, dtype, flow = links[-1], x.dtype, wanted and Wanted(wanted.input)
    for place, link in enumerate(links):
        filters, affine, addend = next(layers), next(layers), residual if link is last else None
        z, normalization, saved_conv, flow = _convolve(x, addend, (filters, affine), link, flow, checked, place)
        if shortcut and link is last:
            both = flow and to_shortcut and Wanted(flow.input, to_shortcut.input)
            x, saved_norm = batch_norm_pair.forward(batch_norm_pair.Norm.of(z, affine, normalization), second, both)
        elif pool and link is last:
            x, saved_norm = pooled_batch_norm.forward(z, affine, normalization, pool, flow)
        else:
            x, saved_norm = batch_norm.forward(z, addend, affine, normalization, flow)
        flow, saved_excitation = wanted_after(flow, affine, dtype), None
        saved += (saved_conv, saved_norm if link is last or (flow and flow.input) else None)
        if link.excitation:
            pair = squeeze_excite.Weights(next(layers), next(layers))
            x, saved_excitation = squeeze_excite.forward(x, None, pair, link.excitation, flow)
            flow = wanted_after(wanted_after(flow, pair[0], dtype), pair[1], dtype)
        saved.append(saved_excitation)
    return (x, x.detach()) if forked else x, (*saved, saved_shortcut)


def backward(saved: tuple[Any, ...], *grads: MaybeTensor) -> tuple[MaybeTensor, MaybeTensor, list[Parameters]]:
    weights: list[Parameters] = []  # from the last
    if type(saved[-3]) is batch_norm_pair.Saved:
        grad, grad_shortcut, *of_norms = batch_norm_pair.backward(saved[-3], *grads)
        grad_residual, _, of_shortcut = conv.backward(saved[-1], grad_shortcut)
        weights += (of_norms[1], of_shortcut)
    else:
        end: Any = pooled_batch_norm if type(saved[-3]) is pooled_batch_norm.Saved else batch_norm
        grad, grad_residual, *of_norms = end.backward(saved[-3], *grads)
    weights.append(of_norms[0])
    for place in range(len(saved) - 4, -1, -3):
        grad, _, filters = conv.backward(saved[place], grad)
        weights.append(filters)
        if place == 0:
            break
        if saved[place - 1] is not None:
            grad, _, excitation = squeeze_excite.backward(saved[place - 1], grad)
            weights += excitation[::-1]
        grad, _, affine = batch_norm.backward(saved[place - 2], grad)
        weights.append(affine)
    return grad, grad_residual, weights[::-1]


def _convolve_again(saved_conv: Any, saved_norm: Any, filters: Parameters, x: MaybeTensor = None) -> tuple[Any, Any]:
    if saved_conv is None:  # Nothing up to here has a gradient.
        return None, saved_norm
    saved_conv = saved_conv if x is None else saved_conv._replace(input=x)
    (z,) = conv.convolution(saved_conv.input, None, filters, conv.Options(False, *saved_conv.options))
    return saved_conv, saved_norm._replace(input=z)


def _retrace(saved: tuple[Any, ...], weights: tuple[Parameters, ...], options: Options, wanted: Wanted) -> Any:
    """With forward's statistics, so that the running ones are not updated twice."""
    again: list[Any] = []
    x, layers = None, iter(weights)
    for place, link in enumerate(options.links):
        (saved_conv, saved_norm, saved_excitation), filters, affine = saved[3 * place :][:3], next(layers), next(layers)
        if type(saved_norm) is batch_norm_pair.Saved:
            saved_conv, main = _convolve_again(saved_conv, saved_norm.main, filters, x)
            _, shortcut = _convolve_again(saved[-1], saved_norm.shortcut, weights[-2])
            saved_norm = saved_norm._replace(main=main, shortcut=shortcut)
        else:
            saved_conv, saved_norm = _convolve_again(saved_conv, saved_norm, filters, x)
        if saved_norm is not None and link is not options.links[-1]:
            normalization = batch_norm.Options(saved_norm.mean, saved_norm.variance, *saved_norm.options)
            x = batch_norm.batch_norm(saved_norm.input, None, affine, normalization)
        if link.excitation:
            flow, pair = Wanted(None if x is None else x.dtype), squeeze_excite.Weights(next(layers), next(layers))
            x = saved_excitation.input if x is None else x
            x, saved_excitation = squeeze_excite.forward(x, None, pair, link.excitation, flow)
        again += (saved_conv, saved_norm, saved_excitation)
    return *again, saved[-1]


conv_chain = Node("conv_chain", forward, backward, retrace=_retrace)
