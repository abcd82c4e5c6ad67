"""A convolution, a batch norm, a residual and an activation, with as few passes over memory as they allow."""

from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.batch_norm import BatchNorm2d, operands_of
from fastops.nn.conv import Conv2d
from fastops.ops.activation import ACTIVATIONS
from fastops.ops.activation import activation as activate
from fastops.ops.batch_norm_kernels import batch_normalize, batch_normalize_forked
from fastops.ops.checks import check_choice
from fastops.ops.conv import conv2d_with_moments
from fastops.ops.fork import fork


def has_hooks(module: nn.Module) -> bool:
    """A forward that is set on the instance counts as one: that is how accelerate offloads weights."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def conv_norm(
    conv: Any, norm: Any, x: Tensor, activation: str | None, residual: Tensor | None = None, forked: bool = False
) -> Any:
    """`activation(norm(conv(x)) + residual)`; if `forked`, as a pair of aliases for two consumers.

    A layer that has been replaced, as by SyncBatchNorm or an adapter, or that has hooks, is called like any module.
    """
    if type(norm) is not BatchNorm2d or has_hooks(norm):
        y = norm(conv(x))
        y = y if residual is None else F.add(y, residual)
        y = y if activation is None else activate(y, None, activation, 0.0, 0.0)
        return fork(y) if forked else y

    if norm.training and type(conv) is Conv2d and conv.padding_mode == "zeros" and not has_hooks(conv):
        y, moments = conv2d_with_moments(
            x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
        )
    else:
        y, moments = conv(x), None
    return (batch_normalize_forked if forked else batch_normalize)(*operands_of(norm, y, residual, activation, moments))


class ConvBatchNorm2d(nn.Sequential):
    """A `Conv2d` without a bias, whose epilogue takes the statistics for the `BatchNorm2d` after it.

    The default padding keeps the size at stride 1, for an odd kernel.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | None = None,
        dilation: int = 1,
        groups: int = 1,
        *,
        activation: str | None = "relu",
    ) -> None:
        check_choice("nn.ConvBatchNorm2d", "activation", activation, (None, *ACTIVATIONS))
        padding = (kernel_size - 1) // 2 * dilation if padding is None else padding
        conv = Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False)
        super().__init__(conv, BatchNorm2d(out_channels))
        self.activation = activation

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        conv, norm = self
        return conv_norm(conv, norm, input, self.activation, residual)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
