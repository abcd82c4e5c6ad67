"""An instance of each torch.nn layer that patch replaces, and inputs for it."""

import pytest
import torch
from torch import nn

import fastops

# They hold other layers, and test_multihead.py and test_encoder_decoder.py have them.
COMPOSITES = {"MultiheadAttention", "TransformerEncoderLayer", "TransformerDecoderLayer", "TransformerEncoder"}
NAMESAKES = [name for name in fastops.nn.__all__ if hasattr(nn, name) and name not in COMPOSITES]
every_layer = pytest.mark.parametrize("name", NAMESAKES)

_ARGUMENTS = {"Linear": (6, 4), "Embedding": (9, 4), "Conv1d": (6, 4, 3), "Conv2d": (6, 4, 3), "Softmax": (1,)}
_ARGUMENTS |= {"LogSoftmax": (1,), "MaxPool2d": (2,), "AvgPool2d": (2,), "AdaptiveAvgPool2d": (2,)}
_ARGUMENTS |= {"GroupNorm": (2, 6), **dict.fromkeys(["Conv3d", "ConvTranspose1d", "ConvTranspose2d"], (6, 4, 3))}
_RANKS = {"Conv1d": 3, "ConvTranspose1d": 3, "BatchNorm1d": 3, "Conv3d": 5, "BatchNorm3d": 5}


def make_layer(name):
    """Each dimension of its input has 6 elements."""
    return getattr(nn, name)(*_ARGUMENTS.get(name, (6,) if "Norm" in name else ()))


def inputs_for(name, device="cpu"):
    shape = (6,) * _RANKS.get(name, 4)
    if name == "Embedding":
        return [torch.randint(9, shape, device=device)]
    x = torch.randn(shape, device=device)
    if name in ("CrossEntropyLoss", "NLLLoss"):
        return [x, torch.randint(6, shape[1:], device=device)]
    return [x, torch.rand_like(x)] if name.endswith("Loss") else [x]
