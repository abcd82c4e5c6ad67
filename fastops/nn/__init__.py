"""Modules. Those that `torch.nn` also has are its subclasses, with the same constructors and state."""

from fastops.nn.attention import SelfAttention
from fastops.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from fastops.nn.conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d
from fastops.nn.conv_norm import ConvBatchNorm2d
from fastops.nn.drop_in import (
    ELU,
    GELU,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    Dropout,
    Dropout2d,
    Embedding,
    GroupNorm,
    Hardsigmoid,
    Hardswish,
    L1Loss,
    LayerNorm,
    LeakyReLU,
    Linear,
    LogSoftmax,
    Mish,
    MSELoss,
    NLLLoss,
    ReLU,
    ReLU2,
    ReLU6,
    RMSNorm,
    Sigmoid,
    SiLU,
    SmoothL1Loss,
    Softmax,
    Softplus,
    Tanh,
)
from fastops.nn.encoder_decoder import TransformerDecoderLayer, TransformerEncoder, TransformerEncoderLayer
from fastops.nn.feed_forward import MLP, GatedMLP, SwiGLU
from fastops.nn.kv_cache import KVCache
from fastops.nn.loss import LinearCrossEntropy
from fastops.nn.moe import MoE
from fastops.nn.multihead import MultiheadAttention
from fastops.nn.narrow_mlp import NarrowMLP
from fastops.nn.pool import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from fastops.nn.rotary import RotaryEmbedding
from fastops.nn.transformer import TransformerBlock

__all__ = [
    "ELU",
    "GELU",
    "MLP",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvBatchNorm2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "Embedding",
    "GatedMLP",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "KVCache",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LinearCrossEntropy",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Mish",
    "MoE",
    "MultiheadAttention",
    "NLLLoss",
    "NarrowMLP",
    "RMSNorm",
    "ReLU",
    "ReLU2",
    "ReLU6",
    "RotaryEmbedding",
    "SelfAttention",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "SwiGLU",
    "Tanh",
    "TransformerBlock",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
