"""The ops. Those that `torch.nn.functional` also has take the same arguments and give the same results.

Any other name of `torch.nn.functional` is torch's own function here, so that this module can be imported in its place.
"""

import typing

import torch

from fastops.ops.attention import flash_attention, packed_flash_attention, scaled_dot_product_attention
from fastops.ops.core.copy import cast
from fastops.ops.elementwise.activation import (
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    mish,
    relu,
    relu2,
    relu6,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from fastops.ops.elementwise.arithmetic import add, mul
from fastops.ops.elementwise.dropout import dropout, dropout2d
from fastops.ops.elementwise.gate import geglu, swiglu
from fastops.ops.experts.grouped_mm import grouped_mm
from fastops.ops.experts.moe import moe
from fastops.ops.image.batch_norm import batch_norm
from fastops.ops.image.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d
from fastops.ops.image.group_norm import group_norm
from fastops.ops.image.pool import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from fastops.ops.loss.cross_entropy import cross_entropy
from fastops.ops.loss.linear_cross_entropy import linear_cross_entropy
from fastops.ops.loss.linear_divergence import linear_divergence
from fastops.ops.loss.linear_log_probs import linear_log_probs
from fastops.ops.loss.nll_loss import nll_loss
from fastops.ops.loss.pointwise_loss import binary_cross_entropy_with_logits, l1_loss, mse_loss, smooth_l1_loss
from fastops.ops.matrix.linear import linear
from fastops.ops.matrix.matmul import matmul
from fastops.ops.matrix.mlp import gated_mlp, mlp
from fastops.ops.rows.embedding import embedding
from fastops.ops.rows.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fastops.ops.rows.reduce import amax, mean, sum
from fastops.ops.rows.rope import rope
from fastops.ops.rows.softmax import log_softmax, softmax
from fastops.ops.specialised.narrow_mlp import narrow_mlp
from fastops.ops.specialised.render import volume_render
from fastops.ops.specialised.sparse import sparse_mm

__all__ = [
    "adaptive_avg_pool2d",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "amax",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "cast",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "dropout2d",
    "elu",
    "embedding",
    "flash_attention",
    "gated_mlp",
    "geglu",
    "gelu",
    "group_norm",
    "grouped_mm",
    "hardsigmoid",
    "hardswish",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "log_softmax",
    "matmul",
    "max_pool2d",
    "mean",
    "mish",
    "mlp",
    "moe",
    "mse_loss",
    "mul",
    "narrow_mlp",
    "nll_loss",
    "packed_flash_attention",
    "relu",
    "relu2",
    "relu6",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "sparse_mm",
    "sum",
    "swiglu",
    "tanh",
    "volume_render",
]


def __getattr__(name: str) -> typing.Any:
    if name.startswith("_") or not callable(getattr(torch.nn.functional, name, None)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.nn.functional, name)
