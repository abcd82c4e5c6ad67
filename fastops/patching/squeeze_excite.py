"""Rules for the squeeze-and-excitation modules of timm and torchvision."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.conv_norm import Excitation
from fastops.nn.fusable import Kind, is_plain, parameters_of, why_not_fused
from fastops.ops.core.dtypes import is_autocast, matmul_dtype
from fastops.ops.core.torch_internals import allows_tf32, allows_tf32_in_convolution
from fastops.ops.layers.squeeze_excite import Options, Weights, squeeze_excite
from fastops.patching.gate import stock_of
from fastops.patching.layers import STOCK_ACTIVATIONS, activation_name, activation_part, kind_of, requiring
from fastops.patching.rule import Rule, qualified_name


class _Names(NamedTuple):
    reduce: str
    activation: str
    expand: str
    gate: str


_NAMES = {
    "timm.models._efficientnet_blocks.SqueezeExcite": _Names("conv_reduce", "act1", "conv_expand", "gate"),
    "timm.layers.squeeze_excite.SEModule": _Names("fc1", "act", "fc2", "gate"),
    "torchvision.ops.misc.SqueezeExcitation": _Names("fc1", "activation", "fc2", "scale_activation"),
}
_TIMM_SIGMOID = "timm.layers.activations.Sigmoid"
_GATES: dict[Kind, str] = {nn.Sigmoid: "sigmoid", nn.Hardsigmoid: "hardsigmoid"}
_OTHERS = (("bn", torch.nn.Identity), ("avgpool", nn.AdaptiveAvgPool2d))  # layers that only some have


def _layers(module: Any, name: str) -> list[Any]:
    return [module._modules.get(layer) for layer in _NAMES[name]]


def _is_pointwise(conv: Any) -> bool:
    return (conv.kernel_size, conv.padding, conv.groups) == ((1, 1), (0, 0), 1)


def _is_usual(module: Any) -> bool:
    """Any other keeps its forward, and its layers their rules."""
    reduce, activation, expand, gate = _layers(module, qualified_name(type(module)))
    if not all(type(conv) is torch.nn.Conv2d and _is_pointwise(conv) for conv in (reduce, expand)):
        return False
    is_known_gate = (
        type(gate) in (torch.nn.Sigmoid, torch.nn.Hardsigmoid) or qualified_name(type(gate)) == _TIMM_SIGMOID
    )
    has_extras = getattr(module, "add_maxpool", False) or not isinstance(
        module._modules.get("bn"), torch.nn.Identity | None
    )
    return is_known_gate and isinstance(activation, STOCK_ACTIVATIONS) and not has_extras


def _parts(module: Any) -> str | None:
    held, (reduce, activation, expand, gate) = module._modules, _layers(module, stock_of(module).name)
    parts = [(reduce, nn.Conv2d), activation_part(activation), (expand, nn.Conv2d)]
    parts.append((gate, nn.Hardsigmoid if kind_of(gate) is nn.Hardsigmoid else nn.Sigmoid))
    parts += [(held[name], kind) for name, kind in _OTHERS if name in held]
    if reason := why_not_fused(module, parts):
        return reason
    pools_otherwise = module.__dict__.get("add_maxpool") or ("avgpool" in held and held["avgpool"].output_size != 1)
    if pools_otherwise or not (_is_pointwise(reduce) and _is_pointwise(expand)):
        return "it is more than an MLP of each channel's mean"
    first: Any = parameters_of(reduce).weight
    second: Any = parameters_of(expand).weight
    if first.dtype is not second.dtype or first.shape[:2] != second.shape[1::-1]:
        return "its weights do not match"
    loses_bits = not is_autocast(first) and allows_tf32() and not allows_tf32_in_convolution()
    return "TF32 is allowed in products, but not in its convolutions" if loses_bits else None


def excitation_of(module: Any) -> Excitation:
    reduce, activation, expand, gate = _layers(module, stock_of(module).name)
    options = Options(activation_name(activation) or "", _GATES[kind_of(gate)])
    return Excitation(module, Weights(parameters_of(reduce), parameters_of(expand)), options)


def excite(self: Any, x: Tensor) -> Tensor:
    return squeeze_excite(x, None, *excitation_of(self)[1:])


def _unusual_input(self: Any, x: Any = None) -> str | None:
    weight = _layers(self, stock_of(self).name)[0].weight
    if not (is_plain(x) and x.dim() == 4 and x.shape[1] == weight.shape[1] and x.device == weight.device):
        return "its input is not a batch of images with its channels"
    dtype = matmul_dtype(x)
    return (
        None if dtype == matmul_dtype(weight) and x.dtype in (dtype, torch.float32) else "its input has another dtype"
    )


def _sigmoid(self: Any, x: Tensor) -> Tensor:
    return F.sigmoid(x)


_RULE = Rule(
    ("block", "conv", "activation", "pool"),
    excite,
    concerns=_is_usual,
    parts=_parts,
    inputs=_unusual_input,
    kernels=("gemm", "elementwise", "reduce"),
)
RULES = {
    **dict.fromkeys(_NAMES, _RULE),
    _TIMM_SIGMOID: Rule(("activation",), _sigmoid, nn.Sigmoid, is_pure=True, obstacle=requiring(inplace=False)),
}
