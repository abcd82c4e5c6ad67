"""Rules that fuse convolution, batch norm, residual and activation: in a Sequential, and in the ResNets of torchvision
and timm. They see the layers that layers.py has replaced, and call any other as a module.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from fastops.nn import BatchNorm2d, GroupNorm
from fastops.nn.conv_norm import bare_shortcut, conv_norm_pool, conv_norms
from fastops.nn.fusable import is_bare, is_plain, may_fuse, why_not_fused
from fastops.ops.elementwise.fork import Pair, fork
from fastops.ops.image.group_norm import in_order_of_torch
from fastops.patching import layout
from fastops.patching.gate import stock_of
from fastops.patching.layers import activation_name, activation_part, kind_of
from fastops.patching.linear_runs import is_activated_linear, run_linears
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
    (x, residual), downsample = fork(x) if isinstance(x, Tensor) else x, block.downsample
    shortcut = bare_shortcut(_flattened([downsample])) if downsample is not None and units[-1][2] == "relu" else None
    residual = residual if downsample is None or shortcut else downsample(residual)
    return conv_norms(block, units, x, residual, forked, are_norms_bare=True, shortcut=shortcut)


def _residual_block(self: Any, x: Tensor) -> Tensor | Pair:
    return _fused_block(self, x, False)


def _runs(module: Any, forward: Any) -> bool:
    return kind_of(module) is forward and is_bare(module, forward)


def _flattened(modules: Iterable[Any]) -> list[Any]:
    """So that a fork can pass from one stage to the next."""
    return [layer for module in modules for layer in (_flattened(module) if _runs(module, _sequence) else [module])]


def _is_indifferent(layer: Any, is_block: bool) -> bool:
    """To the layout. A block's norms and activations are known to be."""
    if not is_block:
        return layout.is_indifferent(layer)
    shortcut = [] if layer.downsample is None else _flattened([layer.downsample])
    return all([layout.is_indifferent(each) for each in (*[unit[0] for unit in _units(layer)], *shortcut)])


def _fused_activation(owner: nn.Module, layer: Any) -> str | None:
    name = None if layer is None else activation_name(layer)
    return name if name and may_fuse(owner, [activation_part(layer)]) else None


def _step(owner: nn.Module, layers: list[Any], x: Any, forks: bool) -> tuple[Any, int]:
    """Runs the first of four layers, and those that fuse with it. Returns how many ran. With `forks`, the result of
    all four is a fork.
    """
    first, second, third, fourth = layers
    if _is_conv_norm(first, second) and is_plain(x) and may_fuse(owner, [(second, BatchNorm2d)]):
        activation = _fused_activation(owner, third)
        is_pooled = activation == "relu" and isinstance(fourth, nn.MaxPool2d)
        if is_pooled and (pooled := conv_norm_pool(first, second, fourth, x, forks)) is not None:
            return pooled, 4
        return conv_norms(owner, [(first, second, activation)], x, are_norms_bare=True), 3 if activation else 2
    is_group_norm = isinstance(first, nn.GroupNorm) and is_plain(x) and x.dim() > 2 and is_bare(first, GroupNorm)
    if is_group_norm and (activation := _fused_activation(owner, second)):
        return GroupNorm.forward(first, in_order_of_torch(x), activation=activation), 2
    return run_linears(owner, layers[:3], x) or (first(x), 1)


def _run(owner: nn.Module, modules: Iterable[Any], x: Any) -> Any:
    layers: list[Any] = [*_flattened(modules), *[None] * 4]
    is_block, index = [_runs(layer, _residual_block) for layer in layers], 0
    is_forked = is_restrided = False
    while index < len(layers) - 4:
        layer = layers[index]
        may_restride = not is_forked and layout.is_contiguous_batch(
            x, layer._modules.get("conv1") if is_block[index] else layer
        )
        if (is_restrided or may_restride) and is_restrided != _is_indifferent(layer, is_block[index]):
            change = layout.to_contiguous if is_restrided else layout.to_channels_last
            x, is_restrided = tuple(map(change, x)) if is_forked else change(x), not is_restrided
        if is_block[index] and (is_forked or is_plain(x)):
            is_forked = is_block[index + 1]
            x, count = _fused_block(layer, x, is_forked), 1
        else:
            x, count = _step(owner, layers[index : index + 4], x, is_block[index + 4])
            is_forked = count == 4 and is_block[index + 4]
        index += count
    return layout.to_contiguous(x) if is_restrided else x


def _sequence(self: Any, input: Any) -> Any:
    return _run(self, self, input)


def _has_run_to_fuse(sequence: nn.Sequential) -> bool:
    has_block = any(qualified_name(type(layer)) in _BLOCKS for layer in sequence)
    convolutions = sum(isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d) for layer in sequence)
    has_group_norm = any(isinstance(layer, nn.GroupNorm) for layer in list(sequence)[:-1])
    has_pair = any(_is_conv_norm(*pair) or is_activated_linear(*pair) for pair in pairwise(sequence))
    return has_block or convolutions > 1 or has_group_norm or has_pair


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
