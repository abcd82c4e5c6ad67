"""Rules for torch.nn's layers: each becomes its namesake in fastops.nn."""

from typing import Any

import torch

from fastops import nn
from fastops.patching.rule import Rule, only_runs, qualified_name

_FAMILIES = {
    "linear": "Linear",
    "embedding": "Embedding",
    "norm": "LayerNorm RMSNorm BatchNorm1d BatchNorm2d BatchNorm3d",
    "activation": "ReLU ReLU6 LeakyReLU ELU GELU SiLU Mish Softplus Sigmoid Tanh Hardswish Hardsigmoid"
    " Softmax LogSoftmax",
    "dropout": "Dropout Dropout2d",
    "conv": "Conv1d Conv2d",
    "pool": "MaxPool2d AvgPool2d AdaptiveAvgPool2d",
    "loss": "CrossEntropyLoss NLLLoss MSELoss L1Loss SmoothL1Loss BCEWithLogitsLoss",
}
# The only values of these options that our kernels take.
_REQUIRED = {"max_norm": None, "sparse": False, "padding_mode": "zeros"}


def unsupported_option(module: torch.nn.Module) -> str | None:
    for option, required in _REQUIRED.items():
        if (value := getattr(module, option, required)) != required:
            return f"{option}={value!r} is not supported"
    return None


def fusable_activation(module: Any) -> str | None:
    """The name under which a fused op computes this patched module, if one can."""
    if only_runs(module, nn.ReLU.forward):
        return "relu"
    if only_runs(module, nn.SiLU.forward):
        return "silu"
    if only_runs(module, nn.GELU.forward):
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return None


RULES = {
    qualified_name(getattr(torch.nn, name)): Rule(
        (family,), getattr(nn, name).forward, subclass=getattr(nn, name), obstacle=unsupported_option
    )
    for family, names in _FAMILIES.items()
    for name in names.split()
}
