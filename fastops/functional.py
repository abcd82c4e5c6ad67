"""The ops. Those that `torch.nn.functional` also has take the same arguments and give the same results."""

from fastops.ops.activation import (
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    mish,
    relu,
    relu6,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from fastops.ops.arithmetic import add, mul
from fastops.ops.attention import flash_attention, packed_flash_attention, scaled_dot_product_attention
from fastops.ops.batch_norm import batch_norm
from fastops.ops.conv import conv1d, conv2d
from fastops.ops.copy import cast
from fastops.ops.cross_entropy import cross_entropy
from fastops.ops.dropout import dropout, dropout2d
from fastops.ops.embedding import embedding
from fastops.ops.gate import geglu, swiglu
from fastops.ops.linear import linear
from fastops.ops.linear_cross_entropy import linear_cross_entropy
from fastops.ops.matmul import matmul
from fastops.ops.mlp import gated_mlp, mlp
from fastops.ops.narrow_mlp import narrow_mlp
from fastops.ops.nll_loss import nll_loss
from fastops.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fastops.ops.pointwise_loss import binary_cross_entropy_with_logits, l1_loss, mse_loss, smooth_l1_loss
from fastops.ops.pool import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from fastops.ops.reduce import amax, mean, sum
from fastops.ops.render import volume_render
from fastops.ops.rope import rope
from fastops.ops.softmax import log_softmax, softmax
from fastops.ops.sparse import sparse_mm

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
    "cross_entropy",
    "dropout",
    "dropout2d",
    "elu",
    "embedding",
    "flash_attention",
    "gated_mlp",
    "geglu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "max_pool2d",
    "mean",
    "mish",
    "mlp",
    "mse_loss",
    "mul",
    "narrow_mlp",
    "nll_loss",
    "packed_flash_attention",
    "relu",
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
