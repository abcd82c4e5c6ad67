"""torch.nn's convolutions, on our kernels."""

from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.fusable import fusable
from fastops.ops.core.checks import check_choice


def _check_padding_mode(module: Any) -> None:
    if module.padding_mode != "zeros":
        name = f"nn.Conv{'Transpose' * module.transposed}{len(module.kernel_size)}d"
        check_choice(name, "padding_mode", module.padding_mode, ("zeros",))


def _options(module: Any) -> tuple[Any, ...]:
    _check_padding_mode(module)
    return module.stride, module.padding, module.dilation, module.groups


def _transposed_options(module: Any, input: Tensor, output_size: list[int] | None) -> tuple[Any, ...]:
    _check_padding_mode(module)
    stride, padding, kernel, dilation = module.stride, module.padding, module.kernel_size, module.dilation
    output_padding = module._output_padding(input, output_size, stride, padding, kernel, len(kernel), dilation)
    return stride, padding, output_padding, module.groups, dilation


class Conv1d(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return F.conv1d(input, self.weight, self.bias, *_options(self))


@fusable
class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, self.bias, *_options(self))


class Conv3d(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        return F.conv3d(input, self.weight, self.bias, *_options(self))


class ConvTranspose1d(nn.ConvTranspose1d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return F.conv_transpose1d(input, self.weight, self.bias, *_transposed_options(self, input, output_size))


class ConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return F.conv_transpose2d(input, self.weight, self.bias, *_transposed_options(self, input, output_size))
