"""Networks for small images. Their weights are channels-last, so every activation is too."""

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn, toolchain
from fastops.models.resnet import CNN_FAMILIES, Block, basic_layers
from fastops.ops.core.checks import shape_error
from fastops.ops.core.copy import merge_dims


def _pooled_layer(in_channels: int, out_channels: int) -> list[torch.nn.Module]:
    return [nn.ConvBatchNorm2d(in_channels, out_channels, 3), nn.MaxPool2d(2)]


class _Classifier(torch.nn.Module):
    """`features`, then a linear `head` over all their pixels."""

    def __init__(self, image_shape: tuple[int, int, int], features: list[torch.nn.Module], head: nn.Linear) -> None:
        super().__init__()
        self.image_shape = image_shape
        self.features = torch.nn.Sequential(*features)
        self.head = head
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        toolchain.expect(*CNN_FAMILIES)

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(images, Tensor) and images.shape[1:] != self.image_shape:
            accepted = "[batch, {}, {}, {}]".format(*self.image_shape)
            raise shape_error(f"models.{type(self).__name__}", "images", images, accepted)
        # With the channels innermost, flattening is a view.
        return self.head(merge_dims(self.features(images).permute(0, 2, 3, 1), 1, 4))


class SmallCNN(_Classifier):
    """Two convolutions, each with batch norm, ReLU and pooling. The defaults suit MNIST."""

    def __init__(self, *, num_classes: int = 10, in_channels: int = 1, image_size: int = 28, width: int = 32) -> None:
        features = [*_pooled_layer(in_channels, width), *_pooled_layer(width, 2 * width)]
        head = nn.Linear(2 * width * (image_size // 4) ** 2, num_classes)
        super().__init__((in_channels, image_size, image_size), features, head)


class CifarResNet(_Classifier):
    """Nine layers for 32 x 32 images, after David Page's ResNet-9."""

    def __init__(self, *, num_classes: int = 10, width: int = 64) -> None:
        features = [
            nn.ConvBatchNorm2d(3, width, 3),
            *_pooled_layer(width, 2 * width),
            Block(2 * width, basic_layers(2 * width, 1)),
            *_pooled_layer(2 * width, 4 * width),
            *_pooled_layer(4 * width, 8 * width),
            Block(8 * width, basic_layers(8 * width, 1)),
            nn.MaxPool2d(4),
        ]
        super().__init__((3, 32, 32), features, nn.Linear(8 * width, num_classes, bias=False))
        # Maxima are large, and unscaled logits would not stand a high learning rate.
        self.logit_scale: Tensor
        self.register_buffer("logit_scale", torch.tensor(0.125))

    def forward(self, images: Tensor) -> Tensor:
        return F.mul(super().forward(images), self.logit_scale)
