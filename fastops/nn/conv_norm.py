"""A convolution, a batch norm, a residual and an activation, with as few passes over memory as they allow."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.batch_norm import BatchNorm2d, operands_of
from fastops.nn.conv import Conv2d
from fastops.nn.fusable import are_trained_as, is_bare, is_plain, may_fuse
from fastops.ops.blocks.conv_chain import FastopsConvChain, Link
from fastops.ops.core.checks import check_choice
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.elementwise.activation import activation as activate
from fastops.ops.elementwise.fork import adds_own_gradients, fork
from fastops.ops.image.batch_norm_kernels import batch_normalize, batch_normalize_forked
from fastops.ops.image.conv import conv2d_with_moments

Unit = tuple[Any, Any, str | None]


def conv_norms(
    owner: nn.Module,
    units: Sequence[Unit],
    x: Tensor,
    residual: Tensor | None = None,
    forked: bool = False,
    *,
    are_norms_bare: bool = False,
) -> Any:
    """`x = activation(norm(conv(x)))` for each unit, with `residual` added before the last activation; if `forked`, as
    a pair of aliases for two consumers.

    A layer that has been replaced, as by SyncBatchNorm or an adapter, or that has hooks, is called like any module.
    `are_norms_bare` spares asking again.
    """
    convs, norms = [(unit[0], Conv2d) for unit in units], [(unit[1], BatchNorm2d) for unit in units]
    if not may_fuse(owner, convs if are_norms_bare else convs + norms):
        bare = [(is_bare(*conv), is_bare(*norm)) for conv, norm in zip(convs, norms, strict=True)]
    elif chain := _as_chain(units, x, residual):
        return FastopsConvChain.apply(to_dtype(x, matmul_dtype(x)), residual, chain[0], forked, *chain[1])
    else:
        bare = [(True, True)] * len(units)
    for unit, pair in zip(units[:-1], bare, strict=False):
        x = _conv_norm(unit, *pair, x, None, False)
    return _conv_norm(units[-1], *bare[-1], x, residual, forked)


def _as_chain(units: Sequence[Unit], x: Tensor, residual: Tensor | None) -> tuple[list[Link], list[Tensor]] | None:
    """The links and their parameters, for the usual training call."""
    if not (adds_own_gradients() and is_plain(x) and x.dim() == 4):
        return None
    dtype, links = matmul_dtype(x), []
    parameters: list[Tensor] = []
    if residual is not None and not (is_plain(residual) and residual.dtype == dtype and units[-1][2] in (None, "relu")):
        return None
    for conv, norm, activation in units:
        if not (conv.padding_mode == "zeros" and conv.bias is None):
            return None
        if not (norm.training and norm.track_running_stats and norm.eps > 0):
            return None
        geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        buffers = norm._buffers  # Attributes would take longer than all the checks.
        running = (buffers.get("running_mean"), buffers.get("running_var"), buffers.get("num_batches_tracked"))
        links.append(Link(geometry, running, norm.momentum, norm.eps, activation or "none"))
        parameters += (conv.weight, norm.weight, norm.bias)
        if list in map(type, geometry) or type(None) in map(type, running):
            return None
    return (links, parameters) if are_trained_as(parameters, dtype, x.device) else None


def _conv_norm(
    unit: Unit, is_conv_bare: bool, is_norm_bare: bool, x: Tensor, residual: Tensor | None, forked: bool
) -> Any:
    conv, norm, activation = unit
    if is_conv_bare and is_norm_bare and norm.training and conv.padding_mode == "zeros" and is_plain(x):
        y, moments = conv2d_with_moments(
            x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
        )
    else:
        y, moments = conv(x), None
    if is_norm_bare and is_plain(y) and (residual is None or (is_plain(residual) and residual.shape == y.shape)):
        norm._check_input_dim(y)
        operands = operands_of(norm, y, residual, activation, moments)
        return (batch_normalize_forked if forked else batch_normalize)(*operands)
    y = norm(y) if residual is None else F.add(norm(y), residual)
    y = y if activation is None else activate(y, None, activation, 0.0, 0.0)
    return fork(y) if forked else y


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
