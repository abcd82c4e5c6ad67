"""Rules that fuse convolution, batch norm, residual and activation: in a Sequential, and in the ResNets of torchvision
and timm. They see the layers that layers.py has replaced, and call any other as a module.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from fastops.nn import BatchNorm2d
from fastops.nn.conv_norm import conv_norms
from fastops.nn.fusable import is_bare, is_plain, may_fuse, why_not_fused
from fastops.ops.elementwise.fork import Pair, fork
from fastops.patching.gate import stock_of
from fastops.patching.layers import activation_name, activation_part, kind_of
from fastops.patching.rule import Rule, qualified_name

_FAMILIES = ("block", "norm")
_BLOCKS = {
    f"{library}.models.resnet.{name}": [
        (f"conv{n}", f"bn{n}", "relu" if library == "torchvision" else f"act{n}") for n in numbers
    ]
    for library in ("torchvision", "timm")
    for name, numbers in (("BasicBlock", (1, 2)), ("Bottleneck", (1, 2, 3)))
}
# timm's optional layers, which lie between those that would be fused.
_EXTRAS = ("drop_block", "aa", "se", "drop_path")


def _is_conv_norm(first: Any, second: Any) -> bool:
    return isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d)


def _extra_layer(block: Any) -> str | None:
    for name in _EXTRAS:
        layer = block._modules.get(name, block.__dict__.get(name))
        if layer is not None and type(layer) is not nn.Identity:
            return f"its {name} lies between the layers to fuse"
    return None


def _units(block: Any) -> list[list[Any]]:
    """Each convolution, with its norm and its activation."""
    names = _BLOCKS[stock_of(block).name]
    return [[block._modules.get(name) or getattr(block, name) for name in unit] for unit in names]


def _activations(units: list[list[Any]]) -> list[Any]:
    """torchvision's block has one for all."""
    return [units[0][2]] if units[0][2] is units[-1][2] is units[-2][2] else [unit[2] for unit in units]


def _block_parts(block: Any) -> str | None:
    """A convolution may be anything, since conv_norms can call it."""
    units, layers = _units(block), block._modules
    parts = [(norm, BatchNorm2d) for _, norm, _ in units] + [activation_part(last) for last in _activations(units)]
    return why_not_fused(
        block, parts + [(layers[name], nn.Identity) for name in _EXTRAS if layers.get(name) is not None]
    )


def _fused_block(block: Any, x: Tensor | Pair, forked: bool) -> Tensor | Pair:
    """Takes a fork and, if `forked`, gives one, so that a batch norm adds the two gradients as it reads them."""
    units = [(conv, norm, activation_name(activation)) for conv, norm, activation in _units(block)]
    x, shortcut = fork(x) if isinstance(x, Tensor) else x
    return conv_norms(
        block,
        units,
        x,
        shortcut if block.downsample is None else block.downsample(shortcut),
        forked,
        are_norms_bare=True,
    )


def _residual_block(self: Any, x: Tensor) -> Tensor | Pair:
    return _fused_block(self, x, False)


def _runs(module: Any, forward: Any) -> bool:
    return kind_of(module) is forward and is_bare(module, forward)


def _flattened(modules: Iterable[Any]) -> list[Any]:
    """So that a fork can pass from one stage to the next."""
    return [layer for module in modules for layer in (_flattened(module) if _runs(module, _sequence) else [module])]


def _run(owner: nn.Module, modules: Iterable[Any], x: Any) -> Any:
    layers: list[Any] = [*_flattened(modules), None, None]
    is_block, index, is_forked = [_runs(layer, _residual_block) for layer in layers], 0, False
    while index < len(layers) - 2:
        first, second, third = layers[index : index + 3]
        if is_block[index] and (is_forked or is_plain(x)):
            is_forked = is_block[index + 1]
            x, index = _fused_block(first, x, is_forked), index + 1
        elif _is_conv_norm(first, second) and is_plain(x) and may_fuse(owner, [(second, BatchNorm2d)]):
            name = None if third is None else activation_name(third)
            activation = name if name and may_fuse(owner, [activation_part(third)]) else None
            x, index = (
                conv_norms(owner, [(first, second, activation)], x, are_norms_bare=True),
                index + (3 if activation else 2),
            )
        else:
            x, index = first(x), index + 1
    return x


def _sequence(self: Any, input: Any) -> Any:
    return _run(self, self, input)


def _has_run_to_fuse(sequence: nn.Sequential) -> bool:
    has_block = any(qualified_name(type(layer)) in _BLOCKS for layer in sequence)
    return has_block or any(_is_conv_norm(*pair) for pair in pairwise(sequence))


def _torchvision_resnet(self: Any, x: Tensor) -> Tensor:
    """For the stem, whose activations are as large as any, and for the forks between stages."""
    stages = [self.layer1, self.layer2, self.layer3, self.layer4]
    return self.fc(_run(self, [self.conv1, self.bn1, self.relu, self.maxpool, *stages, self.avgpool], x).flatten(1))


_SEQUENCE = Rule(_FAMILIES, _sequence, concerns=_has_run_to_fuse)
_BLOCK = Rule((*_FAMILIES, "activation"), _residual_block, obstacle=_extra_layer, parts=_block_parts)
RULES = {
    qualified_name(nn.Sequential): _SEQUENCE,
    "torchvision.ops.misc.Conv2dNormActivation": _SEQUENCE,
    "torchvision.models.resnet.ResNet": Rule((*_FAMILIES, "activation"), _torchvision_resnet),
    **dict.fromkeys(_BLOCKS, _BLOCK),
}
