"""Rules for torch.nn's layers: each gets the forward of its namesake in fastops.nn."""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.fallback import PATCH
from fastops.nn.fusable import Kind, why_not_fused
from fastops.ops.core.checks import shape_error
from fastops.patching.rule import Obstacle, Rule, qualified_name
from fastops.patching.speed import slower_convolution, slower_product

_FAMILIES = {
    "linear": "Linear",
    "embedding": "Embedding",
    "norm": "LayerNorm RMSNorm GroupNorm BatchNorm1d BatchNorm2d BatchNorm3d",
    "activation": "ReLU ReLU6 LeakyReLU ELU GELU SiLU Mish Softplus Sigmoid Tanh Hardswish Hardsigmoid"
    " Softmax LogSoftmax",
    "dropout": "Dropout Dropout2d",
    "conv": "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d",
    "pool": "MaxPool2d AvgPool2d AdaptiveAvgPool2d",
    "loss": "CrossEntropyLoss NLLLoss MSELoss L1Loss SmoothL1Loss BCEWithLogitsLoss",
}
# The activations that a fused op has, by its name for them.
ACTIVATIONS: dict[Kind, str] = {nn.ReLU: "relu", nn.SiLU: "silu", nn.GELU: "gelu"}
STOCK_ACTIVATIONS = (torch.nn.ReLU, torch.nn.SiLU, torch.nn.GELU)


def requiring(**options: Any) -> Obstacle:
    """For options of which our kernels take only one value."""

    def obstacle(module: Any) -> str | None:
        for option, required in options.items():
            if (value := getattr(module, option)) != required:
                return f"{option}={value!r} is not supported"
        return None

    return obstacle


OBSTACLES = {
    "Embedding": requiring(max_norm=None, sparse=False),
    "ReLU6": requiring(min_val=0, max_val=6),
    **dict.fromkeys(_FAMILIES["conv"].split(), requiring(padding_mode="zeros")),
}
_SLOWER = {"linear": slower_product, "conv": slower_convolution}


def kind_of(module: Any) -> Kind:
    """What it was patched as, or else its class. `fusable.is_bare` says whether that still holds."""
    patch = module.__dict__.get(PATCH) if isinstance(module, torch.nn.Module) else None
    return type(module) if patch is None else patch.gate.kind


def activation_part(module: Any) -> tuple[Any, Kind]:
    kind = kind_of(module)
    return module, kind if kind in ACTIVATIONS else nn.ReLU


def activation_name(module: Any) -> str | None:
    name = ACTIVATIONS.get(kind_of(module))
    return "gelu_tanh" if name == "gelu" and getattr(module, "approximate", None) == "tanh" else name


def _linear_cross_entropy(self: Any, input: Tensor, target: Tensor) -> Tensor:
    if input.dim() > 2:
        raise shape_error("linear_cross_entropy", "input", input, "one or two dimensions")
    options = {name: getattr(self, name) for name in ("weight", "reduction", "ignore_index", "label_smoothing")}
    return F.linear_cross_entropy(input, self.linear.weight, target, linear_bias=self.linear.bias, **options)


RULES = {
    qualified_name(getattr(torch.nn, name)): Rule(
        (family,),
        getattr(nn, name).forward,
        getattr(nn, name),
        is_pure=True,
        obstacle=OBSTACLES.get(name, Rule.obstacle),
        parts=_SLOWER.get(family, Rule.parts),
    )
    for family, names in _FAMILIES.items()
    for name in names.split()
}
RULES["torch.nn.modules.loss.LinearCrossEntropyLoss"] = Rule(
    ("loss", "linear"),
    _linear_cross_entropy,
    is_pure=True,
    obstacle=requiring(out_features=()),
    parts=lambda loss: why_not_fused(loss, [(loss.linear, nn.Linear)]),
)
