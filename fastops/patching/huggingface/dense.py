"""Blocks that many families share to the letter, and that are known by their fingerprints.

T5's MLPs branch on a dtype, and the end of BERT's sublayers takes two tensors, so neither can be read.
"""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.block_call import branch_dropout
from fastops.nn.fusable import is_plain, parameters_of, why_not_fused
from fastops.nn.sublayers import rate_of
from fastops.ops.blocks.post_norm import Options, Weights, post_norm
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.layer import node_for
from fastops.ops.rows.norm import norm_options
from fastops.patching.gate import gate_for
from fastops.patching.huggingface import layers
from fastops.patching.huggingface.linears import child, linear, linear_parts, product_dtype, weights_of
from fastops.patching.huggingface.reading.mlp import Mlp
from fastops.patching.huggingface.reading.stand_in import width_of
from fastops.patching.layers import activation_name, activation_part
from fastops.patching.rule import Rule


def _is_known(module: Any, rule: Rule) -> bool:
    return gate_for(type(module), rule).stock.is_known


def _mlp_rule(known_as: str, gate: str | None, up: str) -> Rule:
    form = Mlp(gate, up, True, "act", "wo", (), ())

    def multiplies_alike(mlp: Any) -> bool:
        """In float16, transformers keeps the last layer in float32."""
        return matmul_dtype(child(mlp, up).weight) == matmul_dtype(child(mlp, "wo").weight)

    def concerns(mlp: Any) -> bool:
        return _is_known(mlp, rule) and isinstance(mlp.act, layers.FUSED_ACTIVATIONS) and multiplies_alike(mlp)

    def parts(mlp: Any) -> str | None:
        others = [activation_part(child(mlp, "act")), (child(mlp, "dropout"), nn.Dropout)]
        reason = why_not_fused(mlp, layers.mlp_linears(mlp, form) + others)
        return reason or (None if multiplies_alike(mlp) else "its last layer has another dtype")

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        x, rate = hidden_states, rate_of(child(self, "dropout"))
        if not rate:
            return layers.fused_mlp(self, form, x)
        hidden = linear(x, weights_of(child(self, gate or up)), activation=activation_name(child(self, "act")))
        hidden = F.mul(hidden, linear(x, weights_of(child(self, up)))) if gate else hidden
        return linear(F.dropout(hidden, rate), weights_of(child(self, "wo")))

    families = ("mlp", "linear", "activation", "dropout")
    rule = Rule(families, forward, is_pure=True, known_as=known_as, concerns=concerns, parts=parts)
    return rule


DENSE, GATED_DENSE = (
    _mlp_rule("transformers.DenseActDense", None, "wi"),
    _mlp_rule("transformers.DenseGatedActDense", "wi_0", "wi_1"),
)


def _output(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
    norm = child(self, "LayerNorm")
    weights = Weights(weights_of(child(self, "dense")), parameters_of(norm))
    dtype = product_dtype(hidden_states, weights.linear)
    settings = norm_options(
        "layer_norm", input_tensor, None, norm.normalized_shape, *weights.norm, norm.eps, None, "torch"
    )
    options = Options(branch_dropout(rate_of(child(self, "dropout")), input_tensor), settings)
    return node_for(post_norm, weights.linear)(hidden_states, input_tensor, weights, options, dtype)[0]


def _output_parts(output: Any) -> str | None:
    others = [(child(output, "LayerNorm"), nn.LayerNorm), (child(output, "dropout"), nn.Dropout)]
    return why_not_fused(output, linear_parts(output, "dense") + others)


def _unusual_summands(self: Any, hidden_states: Any = None, input_tensor: Any = None) -> str | None:
    x, residual, width = hidden_states, input_tensor, width_of(child(self, "dense"))
    if not (is_plain(x) and is_plain(residual) and residual.shape == (*x.shape[:-1], width)):
        return "its residual has another shape than its result"
    is_usual = residual.dtype in (matmul_dtype(x), torch.float32) and x.dtype.itemsize <= residual.dtype.itemsize
    has_rows = residual.device == x.device and len(child(self, "LayerNorm").normalized_shape) == 1
    return None if is_usual and has_rows else "its residual has an unusual dtype or device, or its norm several sides"


OUTPUT: Rule = Rule(
    ("block", "linear", "norm", "dropout"),
    _output,
    is_pure=True,
    known_as="transformers.DenseOutput",
    concerns=lambda output: _is_known(output, OUTPUT) and type(output.LayerNorm) is torch.nn.LayerNorm,
    parts=_output_parts,
    inputs=_unusual_summands,
)
