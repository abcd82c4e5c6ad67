"""Rules that fuse convolution, batch norm, residual and activation: in a Sequential, and in the ResNets of torchvision
and timm. They see the layers that layers.py has replaced, and call any other as a module.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from fastops.nn.conv_norm import Unit, conv_norms
from fastops.nn.fusable import has_hooks
from fastops.ops.elementwise.fork import Pair, fork
from fastops.patching.layers import fusable_activation
from fastops.patching.rule import Rule, only_runs, qualified_name, stock_class

_FAMILIES = ("block", "norm")
_BLOCKS = [
    f"{library}.models.resnet.{name}" for library in ("torchvision", "timm") for name in ("BasicBlock", "Bottleneck")
]
# timm's optional layers, which lie between those that would be fused.
_EXTRAS = ("drop_block", "aa", "se", "drop_path")


def _is_conv_norm(first: Any, second: Any) -> bool:
    """Subclasses pass, since conv_norm calls them as modules."""
    return isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d)


def _extra_layer(block: Any) -> str | None:
    for name in _EXTRAS:
        layer = block._modules.get(name)
        if layer is not None and (type(layer) is not nn.Identity or has_hooks(layer)):
            return f"its {name} lies between the layers to fuse"
    return None


def _units(block: Any) -> list[Unit] | None:
    """Each convolution, with its norm and its activation's name; or None if the block cannot be fused now."""
    layers = block._modules
    units = [
        (layers[f"conv{n}"], layers[f"bn{n}"], fusable_activation(layers["relu" if "relu" in layers else f"act{n}"]))
        for n in (1, 2, 3)
        if f"conv{n}" in layers
    ]
    return units if all([unit[2] for unit in units]) and not _extra_layer(block) else None


def _residual_block(self: Any, x: Any, *, forked: bool = False) -> Tensor | Pair:
    """Takes a fork and, if `forked`, gives one, so that a batch norm adds the two gradients as it reads them."""
    units = _units(self)
    if units is None:
        y = stock_class(self).forward(self, x if isinstance(x, Tensor) else x[0])
        return (y, y) if forked else y
    x, shortcut = fork(x) if isinstance(x, Tensor) else x
    return conv_norms(units, x, shortcut if self.downsample is None else self.downsample(shortcut), forked)


def _takes_forks(module: Any) -> bool:
    """A residual block, or a stage of them."""
    if only_runs(module, _sequence):
        return len(module) > 0 and _takes_forks(module[0]) and _takes_forks(module[-1])
    return only_runs(module, _residual_block)


def _run(modules: Iterable[Any], x: Any, forked: bool = False) -> Any:
    layers: list[Any] = [*modules, None, None]
    takes_forks = [*map(_takes_forks, layers[:-2]), forked]
    index = 0
    while index < len(layers) - 2:
        first, second, third = layers[index : index + 3]
        if _is_conv_norm(first, second):
            activation = None if third is None else fusable_activation(third)
            x = conv_norms([(first, second, activation)], x)
            index += 3 if activation else 2
        else:
            x = first(x, forked=True) if takes_forks[index] and takes_forks[index + 1] else first(x)
            index += 1
    return x


def _sequence(self: Any, input: Any, *, forked: bool = False) -> Any:
    return _run(self._modules.values(), input, forked)


def _has_run_to_fuse(sequence: nn.Sequential) -> bool:
    has_block = any(qualified_name(stock_class(layer)) in _BLOCKS for layer in sequence)
    return has_block or any(_is_conv_norm(*pair) for pair in pairwise(sequence))


def _torchvision_resnet(self: Any, x: Tensor) -> Tensor:
    """For the stem, whose activations are as large as any."""
    activation = fusable_activation(self.relu)
    if activation is None:
        return stock_class(self).forward(self, x)
    x = self.maxpool(conv_norms([(self.conv1, self.bn1, activation)], x))
    x = _run([self.layer1, self.layer2, self.layer3, self.layer4], x)
    return self.fc(self.avgpool(x).flatten(1))


_SEQUENCE = Rule(_FAMILIES, _sequence, concerns=_has_run_to_fuse)
RULES = {
    qualified_name(nn.Sequential): _SEQUENCE,
    "torchvision.ops.misc.Conv2dNormActivation": _SEQUENCE,
    "torchvision.models.resnet.ResNet": Rule((*_FAMILIES, "activation"), _torchvision_resnet),
    **dict.fromkeys(_BLOCKS, Rule((*_FAMILIES, "activation"), _residual_block, obstacle=_extra_layer)),
}
