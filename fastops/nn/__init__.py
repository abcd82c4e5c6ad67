"""Modules. Those that `torch.nn` also has are its subclasses, with the same constructors and state."""

from fastops.nn.attention import RotaryEmbedding, SelfAttention
from fastops.nn.drop_in import GELU, CrossEntropyLoss, Embedding, LayerNorm, Linear, LogSoftmax, RMSNorm, Softmax
from fastops.nn.feed_forward import MLP, GatedMLP, SwiGLU
from fastops.nn.loss import LinearCrossEntropy

__all__ = [
    "GELU",
    "MLP",
    "CrossEntropyLoss",
    "Embedding",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "LinearCrossEntropy",
    "LogSoftmax",
    "RMSNorm",
    "RotaryEmbedding",
    "SelfAttention",
    "Softmax",
    "SwiGLU",
]
