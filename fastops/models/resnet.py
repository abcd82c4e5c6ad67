"""ResNet (He, Zhang, Ren and Sun, 2015), with torchvision's layout, initialisation and state_dict keys.

A block's input has two consumers. It therefore travels between blocks as a fork: a pair of aliases, whose gradients the
batch norm that made it adds as it reads them. Called alone, or watched by a hook, a block or a stage takes and gives
plain tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops import nn, toolchain
from fastops.nn.conv_norm import bare_shortcut, conv_norm_pool, conv_norms
from fastops.nn.fusable import fusable, is_bare
from fastops.ops.core.checks import complaint, shape_error
from fastops.ops.elementwise.fork import Pair, fork

CNN_FAMILIES = ("conv", "batch_norm", "pool", "reduce", "gemm", "elementwise", "loss", "copy")


@fusable
class Block(torch.nn.Module):
    """Layers conv1, bn1, conv2, bn2, ..., each given as (channels, kernel size, stride), beside a shortcut."""

    def __init__(self, in_channels: int, layers: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.names = [(f"conv{number}", f"bn{number}") for number in range(1, len(layers) + 1)]
        channels, total_stride = in_channels, 1
        for (conv, norm), (out_channels, size, stride) in zip(self.names, layers, strict=True):
            self.add_module(conv, nn.Conv2d(channels, out_channels, size, stride, size // 2, bias=False))
            self.add_module(norm, nn.BatchNorm2d(out_channels))
            channels, total_stride = out_channels, total_stride * stride
        self.out_channels = channels
        self.downsample = None
        if total_stride != 1 or channels != in_channels:
            self.downsample = nn.ConvBatchNorm2d(in_channels, channels, 1, total_stride, activation=None)

    def layers(self) -> list[tuple[Any, Any]]:
        return [(self._modules[conv], self._modules[norm]) for conv, norm in self.names]

    def forward(self, x: Tensor | Pair, *, forked: bool = False) -> Any:
        (x, residual), downsample = fork(x) if isinstance(x, Tensor) else x, self.downsample
        is_inlined = downsample is not None and is_bare(downsample, nn.ConvBatchNorm2d) and not downsample.activation
        shortcut = bare_shortcut(list(downsample or ())) if is_inlined else None
        residual = residual if downsample is None or shortcut else downsample(residual)
        units = [(conv, norm, "relu") for conv, norm in self.layers()]
        return conv_norms(self, units, x, residual, forked, shortcut=shortcut)


def _chain(modules: Sequence[Any], x: Tensor | Pair, forked: bool) -> Any:
    """Runs blocks or stages in turn, and hands a fork from one to the next where both know what it is."""
    takes_forks = [is_bare(module, Stage if type(module) is Stage else Block) for module in modules] + [forked]
    for index, module in enumerate(modules):
        if takes_forks[index]:
            x = module(x, forked=takes_forks[index + 1])
        else:
            x = module(x if isinstance(x, Tensor) else x[0])
    return x


@fusable
class Stage(torch.nn.Sequential):
    def forward(self, input: Tensor | Pair, *, forked: bool = False) -> Any:
        return _chain(list(self), input, forked)


def basic_layers(width: int, stride: int) -> list[tuple[int, int, int]]:
    return [(width, 3, stride), (width, 3, 1)]


def bottleneck_layers(width: int, stride: int) -> list[tuple[int, int, int]]:
    return [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]


class ResNet(torch.nn.Module):
    """Four stages of `depths` blocks. The weights are channels-last, so every activation is too."""

    def __init__(self, depths: Sequence[int], *, bottleneck: bool, num_classes: int = 1000, width: int = 64) -> None:
        super().__init__()
        if len(depths) != 4 or min(depths) < 1:
            raise ValueError(complaint("models.ResNet", "depths", depths, "four positive integers"))
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU()  # Fused into bn1. It is here so that children() still spells out the network.
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        layers_of, channels, stages = bottleneck_layers if bottleneck else basic_layers, width, []
        for level, depth in enumerate(depths):
            stages.append(Stage())
            for index in range(depth):
                block = Block(channels, layers_of(width << level, 2 if level > 0 and index == 0 else 1))
                stages[-1].append(block)
                channels = block.out_channels
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        toolchain.expect(*CNN_FAMILIES)

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(images, Tensor) and images.dim() != 4:
            raise shape_error("models.ResNet", "images", images, "[batch, channels, height, width]")
        x = conv_norm_pool(self.conv1, self.bn1, self.maxpool, images, forked=True)
        x = x or self.maxpool(conv_norms(self, [(self.conv1, self.bn1, "relu")], images))
        x = _chain([self.layer1, self.layer2, self.layer3, self.layer4], x, forked=False)
        return self.fc(self.avgpool(x).flatten(1))


def resnet18(*, num_classes: int = 1000) -> ResNet:
    return ResNet((2, 2, 2, 2), bottleneck=False, num_classes=num_classes)


def resnet50(*, num_classes: int = 1000) -> ResNet:
    return ResNet((3, 4, 6, 3), bottleneck=True, num_classes=num_classes)
