"""conv2d against cuDNN, on channels-last tensors. Backward is both gradients."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.harness import Race, forward_and_backward, random
from benchmarks.report import OURS
from fastops import functional as F

BATCH = 256


class Layer(NamedTuple):
    inputs: int
    outputs: int
    side: int  # of the input
    kernel: int
    stride: int = 1
    groups: int = 1


STEM = Layer(3, 64, 224, 7, stride=2)
TYPICAL = [
    Layer(64, 64, 56, 3),
    Layer(256, 256, 14, 3),
    Layer(128, 128, 56, 3, stride=2),
    Layer(256, 64, 56, 1),
    Layer(144, 144, 56, 3, groups=144),
]


def resnet50_layers() -> list[Layer]:
    """The distinct ones: those of each stage's first bottleneck, and of its second."""
    layers, inputs, side = [STEM], 64, 56
    for width, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        layers += [
            Layer(inputs, width, side, 1),
            Layer(width, width, side, 3, stride),
            Layer(inputs, 4 * width, side, 1, stride),
        ]
        inputs, side = 4 * width, side // stride
        layers += [Layer(width, inputs, side, 1), Layer(inputs, width, side, 1), Layer(width, width, side, 3)]
    return list(dict.fromkeys(layers))


def convolution(group: str, layer: Layer) -> Iterator[Race]:
    inputs, outputs, side, kernel, stride, groups = layer
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    functions = {OURS: partial(F.conv2d, **options), "cuDNN": partial(torch.nn.functional.conv2d, **options)}
    x, weight = random(BATCH, side, side, inputs), random(outputs, kernel, kernel, inputs // groups)
    tensors = [tensor.detach().permute(0, 3, 1, 2).requires_grad_() for tensor in (x, weight)]
    name = f"{group} {inputs}>{outputs}{' depthwise' * (groups > 1)} {side}px {kernel}x{kernel}/{stride}"
    return forward_and_backward(name, dict(functions), tensors, group=group)


def races() -> Iterator[Race]:
    torch.backends.cudnn.benchmark = True
    yield from convolution("stem", STEM)
    for layer in TYPICAL:
        yield from convolution("typical", layer)
    for layer in resnet50_layers():
        yield from convolution("ResNet-50", layer)
