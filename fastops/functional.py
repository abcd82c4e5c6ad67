"""The ops. Those that `torch.nn.functional` also has take the same arguments and give the same results."""

from fastops.ops.activation import geglu, gelu, swiglu
from fastops.ops.arithmetic import add
from fastops.ops.attention import flash_attention, packed_flash_attention, scaled_dot_product_attention
from fastops.ops.copy import cast
from fastops.ops.cross_entropy import cross_entropy
from fastops.ops.embedding import embedding
from fastops.ops.linear import linear
from fastops.ops.linear_cross_entropy import linear_cross_entropy
from fastops.ops.matmul import matmul
from fastops.ops.mlp import gated_mlp, mlp
from fastops.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fastops.ops.rope import rope
from fastops.ops.softmax import log_softmax, softmax

__all__ = [
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "cast",
    "cross_entropy",
    "embedding",
    "flash_attention",
    "gated_mlp",
    "geglu",
    "gelu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "mlp",
    "packed_flash_attention",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "softmax",
    "swiglu",
]
