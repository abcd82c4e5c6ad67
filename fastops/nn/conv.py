"""torch.nn's convolutions, on our kernels."""

from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.fusable import fusable
from fastops.ops.core.checks import check_choice


def _options(module: nn.Conv1d | nn.Conv2d) -> tuple[Any, ...]:
    check_choice(
        "nn.Conv1d" if isinstance(module, nn.Conv1d) else "nn.Conv2d", "padding_mode", module.padding_mode, ("zeros",)
    )
    return module.stride, module.padding, module.dilation, module.groups


class Conv1d(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return F.conv1d(input, self.weight, self.bias, *_options(self))


@fusable
class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, self.bias, *_options(self))
