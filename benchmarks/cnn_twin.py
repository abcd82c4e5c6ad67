"""The same networks as fastops' CNNs, in plain PyTorch: the peers in races, and the references in tests."""

import copy

from torch import Tensor, nn

import fastops
from fastops.models import CifarResNet, ResNet, SmallCNN
from fastops.models.resnet import Block


class PlainBlock(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        layers = [layer for conv, norm in block.layers() for layer in (conv, norm, fastops.nn.ReLU(inplace=True))]
        self.branch = _in_turn(*layers[:-1])
        self.shortcut = nn.Identity() if block.downsample is None else plain_twin(block.downsample)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class PlainClassifier(nn.Module):
    def __init__(self, model: SmallCNN | CifarResNet) -> None:
        super().__init__()
        self.features, self.head = plain_twin(model.features), plain_twin(model.head)
        self.scale = float(getattr(model, "logit_scale", 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images).permute(0, 2, 3, 1).flatten(1)) * self.scale


def _in_turn(*modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(*map(plain_twin, modules))


def plain_twin(module: nn.Module) -> nn.Module:
    """torch's own modules, on a copy of the weights, which keep their order."""
    if isinstance(module, ResNet):
        *body, head = module.children()
        return nn.Sequential(*_in_turn(*body), nn.Flatten(), plain_twin(head))
    if isinstance(module, SmallCNN | CifarResNet):
        return PlainClassifier(module)
    if isinstance(module, Block):
        return PlainBlock(module)
    if isinstance(module, fastops.nn.ConvBatchNorm2d):
        return nn.Sequential(
            *_in_turn(*module), {None: nn.Identity(), "relu": nn.ReLU(inplace=True)}[module.activation]
        )
    if isinstance(module, nn.Sequential):
        return _in_turn(*module)
    twin = copy.deepcopy(module)
    twin.__class__ = getattr(nn, type(module).__name__)
    if isinstance(twin, nn.ReLU):
        twin.inplace = True
    return twin
