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
from fastops.ops.image.conv_kernels import output_shape
from fastops.ops.layers import batch_norm, batch_norm_pair, conv, folded_norm, pooled_batch_norm, squeeze_excite

Checked = dict[int, conv.Options]  # by the link's place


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
def _checked(*arguments: Any) -> Checked:
    """The first chain with these arguments fills it in, as each link passes its checks."""
    return {}


def _stand_in(x: Tensor, filters: Any, settings: conv.Options) -> Tensor:
    """For the result of a convolution, which may never exist."""
    return x.new_empty(()).expand(output_shape(x, filters.weight, *settings[1:]))


def _check(x: Tensor, addend: MaybeTensor, layers: Any, link: Link) -> conv.Options:
    (filters, affine), (geometry, running, training, _, eps, activation, _) = layers, link
    settings = conv_options(x, *filters, 2, training, *geometry, None)
    check_batch_norm(_stand_in(x, filters, settings), addend, training, eps, activation, *running[:2], *affine)
    return settings


def _convolve(
    x: Tensor, addend: MaybeTensor, layers: Any, link: Link, wanted: Wanted | None, checked: Checked, place: int
) -> tuple[Tensor, batch_norm.Options, conv.Saved | None, Wanted | None]:
    """A link's convolution and its statistics. The last result is what its norm's backward is to give."""
    filters, (_, running, training, momentum, eps, activation, _) = layers[0], link
    if place not in checked:
        checked[place] = _check(x, addend, layers, link)
    (z, *moments), saved = conv.forward(x, None, filters, checked[place], wanted)
    mean, variance = running[:2]
    if training:
        mean, variance = batch_statistics(z, moments[0] if moments else None, *running, momentum)
    flow = wanted_after(wanted, filters, x.dtype)
    options = batch_norm.Options(mean, variance, eps, activation or "none", training)
    return z, options, saved if flow and flow.input else None, flow


def _can_fold(link: Link, x: Tensor, filters: Parameters) -> bool:
    stride, padding, _, groups = link.geometry
    is_linear = stride in (1, (1, 1), [1, 1]) and padding in (0, (0, 0), [0, 0]) and groups == 1
    return is_linear and link.training and folded_norm.pays(x, filters)


def _folded_end(
    x: Tensor, residual: Tensor, weights: Any, options: Options, wanted: Wanted | None, checked: Checked
) -> tuple[Tensor, Any]:
    last, shortcut, place = options.links[-1], options.shortcut, len(options.links) - 1
    if place not in checked:
        addend = residual
        if shortcut:
            addend = _stand_in(residual, weights[2], _check(residual, None, weights[2:], shortcut))
        checked[place] = _check(x, addend, weights[:2], last)
    beside = folded_norm.Unit(residual, weights[2], weights[3], shortcut.eps) if shortcut else residual
    y, moments, saved = folded_norm.forward(folded_norm.Unit(x, weights[0], weights[1], last.eps), beside, wanted)
    for link, of_link in zip((last, shortcut or last), moments, strict=False):
        batch_statistics(y, of_link, *link.running, link.momentum)
    return y, saved


def _end(
    x: Tensor, residual: Any, weights: tuple[Any, ...], options: Options, wanted: Wanted | None, checked: Checked
) -> tuple[Tensor, tuple[Any, ...]]:
    """The last link, with what it saves and then what the shortcut's convolution does."""
    (*_, last), _, shortcut, pool = options
    place, flow, (filters, affine) = len(options.links) - 1, wanted and Wanted(wanted.input), weights[:2]
    may_fold = residual is not None and last.activation == "relu" and _can_fold(last, x, filters)
    if may_fold and (not shortcut or _can_fold(shortcut, residual, weights[2])):
        y, saved = _folded_end(x, residual, weights, options, wanted, checked)
        return y, (None, saved, None, None)
    saved_shortcut = None
    if shortcut:
        residual, of_shortcut, saved_shortcut, to_shortcut = _convolve(
            residual, None, weights[2:], shortcut, wanted and Wanted(wanted.addend), checked, place + 1
        )
    z, normalization, saved_conv, flow = _convolve(x, residual, weights[:2], last, flow, checked, place)
    if shortcut:
        pair = (
            batch_norm_pair.Norm.of(z, affine, normalization),
            batch_norm_pair.Norm.of(residual, weights[3], of_shortcut),
        )
        y, saved = batch_norm_pair.forward(*pair, flow and to_shortcut and Wanted(flow.input, to_shortcut.input))
    elif pool:
        y, saved = pooled_batch_norm.forward(z, affine, normalization, pool, flow)
    else:
        y, saved = batch_norm.forward(z, residual, affine, normalization, flow)
    return y, (saved_conv, saved, None, saved_shortcut)


def forward(
    x: Tensor, residual: MaybeTensor, weights: tuple[Any, ...], options: Options, wanted: Wanted | None
) -> tuple[Any, tuple[Any, ...]]:
    """The weights, and what is saved, are those of each layer in turn, with the shortcut's last. The residual goes
    before the last activation.
    """
    (links, forked, shortcut, _), layers, saved = options, iter(weights), list[Any]()
    every_link = [*links, shortcut] if shortcut else links
    parts = [part for link in every_link for part in (*link.geometry, *link.running[:2], link.training, *link[4:6])]
    checked, dtype, flow = _checked(x, residual, *parts, *weights), x.dtype, wanted and Wanted(wanted.input)
    for place, link in enumerate(links[:-1]):
        filters, affine = next(layers), next(layers)
        z, normalization, saved_conv, flow = _convolve(x, None, (filters, affine), link, flow, checked, place)
        x, saved_norm = batch_norm.forward(z, None, affine, normalization, flow)
        flow, saved_excitation = wanted_after(flow, affine, dtype), None
        saved += (saved_conv, saved_norm if flow and flow.input else None)
        if link.excitation:
            pair = squeeze_excite.Weights(next(layers), next(layers))
            x, saved_excitation = squeeze_excite.forward(x, None, pair, link.excitation, flow)
            flow = wanted_after(wanted_after(flow, pair[0], dtype), pair[1], dtype)
        saved.append(saved_excitation)
    to_end = Wanted(flow.input, wanted.addend) if flow and wanted else None
    y, of_end = _end(x, residual, tuple(layers), options, to_end, checked)
    return (y, y.detach()) if forked else y, (*saved, *of_end)


def _end_backward(saved: tuple[Any, ...], *grads: MaybeTensor) -> tuple[MaybeTensor, MaybeTensor, list[Parameters]]:
    saved_conv, saved_norm, _, saved_shortcut = saved
    if type(saved_norm) is folded_norm.Saved:
        return folded_norm.backward(saved_norm, *grads)
    if type(saved_norm) is batch_norm_pair.Saved:
        grad, grad_shortcut, affine, of_shortcut = batch_norm_pair.backward(saved_norm, *grads)
        grad_residual, _, filters = conv.backward(saved_shortcut, grad_shortcut)
        beside = [filters, of_shortcut]
    else:
        end: Any = pooled_batch_norm if type(saved_norm) is pooled_batch_norm.Saved else batch_norm
        (grad, grad_residual, affine), beside = end.backward(saved_norm, *grads), []
    grad, _, filters = conv.backward(saved_conv, grad)
    return grad, grad_residual, [filters, affine, *beside]


def backward(saved: tuple[Any, ...], *grads: MaybeTensor) -> tuple[MaybeTensor, MaybeTensor, list[Parameters]]:
    grad, grad_residual, weights = _end_backward(saved[-4:], *grads)
    for place in range(len(saved) - 7, -1, -3):
        saved_conv, saved_norm, saved_excitation = saved[place : place + 3]
        if saved_excitation is not None:
            grad, _, excitation = squeeze_excite.backward(saved_excitation, grad)
            weights[:0] = excitation
        grad, _, affine = batch_norm.backward(saved_norm, grad)
        grad, _, filters = conv.backward(saved_conv, grad)
        weights[:0] = filters, affine
    return grad, grad_residual, weights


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
        if type(saved_norm) is folded_norm.Saved:
            saved_norm = folded_norm.retrace(saved_norm, x)
        elif type(saved_norm) is batch_norm_pair.Saved:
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
