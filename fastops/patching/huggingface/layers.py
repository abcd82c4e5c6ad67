"""Forwards for the norms, embeddings, activations and MLPs of transformers."""

from typing import Any

from torch import Tensor
from transformers import activations

from fastops import functional as F
from fastops import nn
from fastops.patching import layers
from fastops.patching.rule import only_runs, stock_class


def llama_norm(self: Any, hidden_states: Tensor) -> Tensor:
    return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon, casting="llama")


def gemma_norm(self: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, self.weight.shape, self.weight, self.eps, casting="gemma")


def scaled_embedding(self: Any, input_ids: Tensor) -> Tensor:
    return F.mul(nn.Embedding.forward(self, input_ids), F.cast(self.embed_scale, self.weight.dtype))


def transposed_linear(self: Any, x: Tensor) -> Tensor:
    return F.linear(x, self.weight.t(), self.bias)


def silu(self: Any, input: Tensor) -> Tensor:
    return F.silu(input)


def gelu(self: Any, input: Tensor) -> Tensor:
    return F.gelu(input)


def gelu_tanh(self: Any, input: Tensor) -> Tensor:
    return F.gelu(input, "tanh")


ACTIVATIONS = {
    activations.SiLUActivation: silu,
    activations.GELUActivation: gelu,
    activations.GELUTanh: gelu_tanh,
    activations.NewGELUActivation: gelu_tanh,
}


def fusable_activation(module: Any) -> str | None:
    for name, forward in (("silu", silu), ("gelu", gelu), ("gelu_tanh", gelu_tanh)):
        if only_runs(module, forward):
            return name
    return layers.fusable_activation(module)


def are_bare_linears(*modules: Any) -> bool:
    return all([only_runs(module, nn.Linear.forward) for module in modules])


def gated_weights(mlp: Any) -> list[Tensor] | None:
    """Those of gate, up and down, if one op can stand in for the three layers."""
    projections = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if are_bare_linears(*projections) and all([layer.bias is None for layer in projections]):
        return [layer.weight for layer in projections]
    return None


def gated_mlp(self: Any, x: Tensor) -> Tensor:
    activation, weights = fusable_activation(self.act_fn), gated_weights(self)
    if activation and weights:
        return F.gated_mlp(x, *weights, activation=activation)
    if activation in (None, "relu"):
        return stock_class(self).forward(self, x)
    gate, up = self.gate_proj(x), self.up_proj(x)
    if activation == "silu":
        return self.down_proj(F.swiglu(gate, up))
    return self.down_proj(F.geglu(gate, up, approximate="tanh" if activation == "gelu_tanh" else "none"))


def gpt2_mlp(self: Any, hidden_states: Tensor) -> Tensor:
    up, down, activation = self.c_fc, self.c_proj, fusable_activation(self.act)
    if not (activation and only_runs(up, transposed_linear) and only_runs(down, transposed_linear)):
        return stock_class(self).forward(self, hidden_states)
    return self.dropout(F.mlp(hidden_states, up.weight.t(), up.bias, down.weight.t(), down.bias, activation=activation))
