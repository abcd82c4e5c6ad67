"""A convolution, a batch norm, a residual and an activation, with as few passes over memory as they allow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.batch_norm import BatchNorm2d, run_norm
from fastops.nn.conv import Conv2d
from fastops.nn.fusable import fusable, is_bare, is_plain, may_fuse, parameters_of
from fastops.nn.pool import MaxPool2d
from fastops.ops.blocks.conv_chain import Link, Options, conv_chain
from fastops.ops.core.channel_order import has_channels_last
from fastops.ops.core.checks import check_choice
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.torch_internals import is_jit_tracing, is_transformed
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.elementwise.activation import activation as activate
from fastops.ops.elementwise.fork import fork
from fastops.ops.image.conv import conv2d_with_moments
from fastops.ops.layers import squeeze_excite
from fastops.ops.layers.pooled_batch_norm import Pool

Unit = tuple[Any, Any, str | None]


class Excitation(NamedTuple):
    """A bare module, and what it computes."""

    module: nn.Module
    weights: squeeze_excite.Weights
    options: squeeze_excite.Options


def conv_norms(
    owner: nn.Module,
    units: Sequence[Unit],
    x: Tensor,
    residual: Tensor | None = None,
    forked: bool = False,
    *,
    are_norms_bare: bool = False,
    excitation: Excitation | None = None,
    shortcut: Unit | None = None,
) -> Any:
    """`x = activation(norm(conv(x)))` for each unit, with `residual` added before the last activation; if `forked`, as
    a pair of aliases for two consumers.

    A layer that has been replaced, as by SyncBatchNorm or an adapter, or that has hooks, is called like any module.
    `are_norms_bare` spares asking again. An `excitation` comes before the last unit. A `shortcut` comes from
    `bare_shortcut`, and the residual goes through it first; the last activation must then be ReLU.
    """
    convs, norms = [(unit[0], Conv2d) for unit in units], [(unit[1], BatchNorm2d) for unit in units]
    if not may_fuse(owner, convs if are_norms_bare else convs + norms):
        bare = [(is_bare(*conv), is_bare(*norm)) for conv, norm in zip(convs, norms, strict=True)]
    elif links := _as_links([*units, shortcut] if shortcut else units, x, residual):
        weights, beside = [parameters_of(layer) for unit in units for layer in unit[:2]], shortcut and links.pop()
        if excitation:
            weights[-2:-2], links[-2] = excitation.weights, links[-2]._replace(excitation=excitation.options)
        weights += map(parameters_of, shortcut[:2] if shortcut else ())
        return conv_chain(x, residual, tuple(weights), Options(links, forked, beside), matmul_dtype(x))
    else:
        bare = [(True, True)] * len(units)
    if shortcut and residual is not None:
        residual = conv_norms(owner, [shortcut], residual)
    for unit, pair in zip(units[:-1], bare, strict=False):
        x = _conv_norm(unit, *pair, x, None, False)
    return _conv_norm(units[-1], *bare[-1], excitation.module(x) if excitation else x, residual, forked)


def conv_norm_pool(conv: Any, norm: Any, pool: Any, x: Tensor, forked: bool = False) -> Any:
    """`pool(relu(norm(conv(x))))` as one node; or None, if the caller must run them in turn."""
    if not (is_bare(pool, MaxPool2d) and is_bare(conv, Conv2d) and is_bare(norm, BatchNorm2d)) or pool.return_indices:
        return None
    window = Pool(pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode)
    links, weights = _as_links([(conv, norm, "relu")], x, None), (parameters_of(conv), parameters_of(norm))
    if not (links and window.can_run_first and (has_channels_last(x) or has_channels_last(conv.weight))):
        return None
    return conv_chain(x, None, weights, Options(links, forked, pool=window), matmul_dtype(x))


def bare_shortcut(layers: Sequence[Any]) -> Unit | None:
    """If they are a convolution and a batch norm, which need not be called."""
    is_unit = len(layers) == 2 and is_bare(layers[0], Conv2d) and is_bare(layers[1], BatchNorm2d)
    return (layers[0], layers[1], None) if is_unit else None


def geometry_of(conv: Any) -> tuple[Any, Any, Any, int]:
    return conv.stride, conv.padding, conv.dilation, conv.groups


def _as_links(units: Sequence[Unit], x: Tensor, residual: Tensor | None) -> list[Link] | None:
    """None where the layers, which run the same kernels, are to be called one by one."""
    if torch.compiler.is_compiling() or is_transformed() or is_jit_tracing() or not (is_plain(x) and x.dim() == 4):
        return None
    if residual is not None and not (is_plain(residual) and residual.dtype == matmul_dtype(x)):
        return None
    links = []
    for conv, norm, activation in units:
        buffers = norm._buffers  # Attributes would take longer than all the checks.
        running = (buffers.get("running_mean"), buffers.get("running_var"), buffers.get("num_batches_tracked"))
        if conv.padding_mode != "zeros" or not norm.track_running_stats or type(None) in map(type, running):
            return None
        if running[0].requires_grad or running[1].requires_grad:
            return None
        links.append(Link(geometry_of(conv), running, norm.training, norm.momentum, norm.eps, activation))
    return links


def _conv_norm(
    unit: Unit, is_conv_bare: bool, is_norm_bare: bool, x: Tensor, residual: Tensor | None, forked: bool
) -> Any:
    conv, norm, activation = unit
    if is_conv_bare and is_norm_bare and norm.training and conv.padding_mode == "zeros" and is_plain(x):
        y, moments = conv2d_with_moments(x, conv.weight, conv.bias, *geometry_of(conv))
    else:
        y, moments = conv(x), None
    if is_norm_bare and is_plain(y) and (residual is None or (is_plain(residual) and residual.shape == y.shape)):
        norm._check_input_dim(y)
        y = run_norm(norm, y, residual, activation, moments)
    else:
        y = norm(y) if residual is None else F.add(norm(y), residual)
        y = y if activation is None else activate(y, None, activation, 0.0, 0.0)
    return fork(y) if forked else y


@fusable
class ConvBatchNorm2d(nn.Sequential):
    """A `Conv2d` without a bias, whose epilogue takes the statistics for the `BatchNorm2d` after it.

    The default padding keeps the size at stride 1, for an odd kernel.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | None = None,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        *,
        activation: str | None = "relu",
    ) -> None:
        check_choice("nn.ConvBatchNorm2d", "activation", activation, (None, *ACTIVATIONS))
        conv = Conv2d(in_channels, out_channels, kernel_size, stride, padding or 0, dilation, groups, bias=False)
        if padding is None:
            conv.padding = tuple([(k - 1) // 2 * d for k, d in zip(conv.kernel_size, conv.dilation, strict=True)])
        super().__init__(conv, BatchNorm2d(out_channels))
        self.activation = activation

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        conv, norm = self
        return conv_norms(self, [(conv, norm, self.activation)], input, residual)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
