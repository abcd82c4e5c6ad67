"""The MLPs that T5 and its relatives share. They branch on a dtype, so they cannot be read, and have fingerprints."""

from typing import Any

from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import why_not_fused
from fastops.nn.sublayers import rate_of
from fastops.ops.core.dtypes import matmul_dtype
from fastops.patching.gate import gate_for
from fastops.patching.huggingface import layers
from fastops.patching.huggingface.linears import child, linear, weights_of
from fastops.patching.huggingface.reading.mlp import Mlp
from fastops.patching.layers import activation_name, activation_part
from fastops.patching.rule import Rule


def _rule(known_as: str, gate: str | None, up: str) -> Rule:
    form = Mlp(gate, up, True, "act", "wo", (), ())

    def multiplies_alike(mlp: Any) -> bool:
        """In float16, transformers keeps the last layer in float32."""
        return matmul_dtype(child(mlp, up).weight) == matmul_dtype(child(mlp, "wo").weight)

    def concerns(mlp: Any) -> bool:
        is_known = gate_for(type(mlp), rule).stock.is_known
        return is_known and isinstance(mlp.act, layers.FUSED_ACTIVATIONS) and multiplies_alike(mlp)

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
    _rule("transformers.DenseActDense", None, "wi"),
    _rule("transformers.DenseGatedActDense", "wi_0", "wi_1"),
)
