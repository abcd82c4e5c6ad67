"""Forwards for the norms, embeddings, activations and MLPs of transformers."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import activations

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import Part, is_plain, may_fuse, parameters_of, why_not_fused
from fastops.ops.core.dtypes import result_dtype
from fastops.ops.layers.mlp import Weights
from fastops.ops.matrix.mlp import gated_mlp_with_biases
from fastops.patching import layers
from fastops.patching.layers import activation_name, activation_part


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


def relu2(self: Any, input: Tensor) -> Tensor:
    return F.relu2(F.cast(input, result_dtype("pow.Tensor_Scalar", input)))


ACTIVATIONS = {
    activations.ReLUSquaredActivation: relu2,
    activations.SiLUActivation: silu,
    activations.GELUActivation: gelu,
    activations.GELUTanh: gelu_tanh,
    activations.NewGELUActivation: gelu_tanh,
}
layers.ACTIVATIONS.update({relu2: "relu2", silu: "silu", gelu: "gelu", gelu_tanh: "gelu_tanh"})


def other_activation(module: Any) -> str | None:
    """Two of the GELUs call whatever their `act` is."""
    act, is_tanh = module.__dict__.get("act"), isinstance(module, activations.GELUTanh)
    if isinstance(act, functools.partial) and is_tanh and act.keywords == {"approximate": "tanh"}:
        act, is_tanh = act.func, False
    is_written_out = getattr(act, "__name__", None) == ("_gelu_tanh_python" if is_tanh else "_gelu_python")
    is_stock = act is None or is_written_out or (act is torch.nn.functional.gelu and not is_tanh)
    return None if is_stock else "its act is another function"


def child(module: Any, name: str) -> Any:
    """The attribute, which takes several times as long to find in the usual way."""
    layer = module._modules.get(name)
    return getattr(module, name) if layer is None else layer


def linear_parts(module: Any, *names: str) -> list[Part]:
    return [(child(module, name), nn.Linear) for name in names]


def gated_parts(mlp: Any) -> list[Part]:
    return linear_parts(mlp, "gate_proj", "up_proj", "down_proj")


def parameters_in(parts: list[Part]) -> list[Any]:
    return [parameters_of(layer) for layer, _ in parts]


def gate_activation(mlp: Any) -> str | None:
    return why_not_fused(mlp, [activation_part(child(mlp, "act_fn"))])


def gated_mlp(self: Any, x: Tensor) -> Tensor:
    """Between layers that must be called, such as adapters, the gate is still one kernel."""
    activation = activation_name(self.act_fn)
    assert activation
    if may_fuse(self, parts := gated_parts(self)):
        return gated_mlp_with_biases(x, Weights(*parameters_in(parts)), activation)
    gate, up = self.gate_proj(x), self.up_proj(x)
    if activation == "relu" or not (
        is_plain(gate) and is_plain(up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)
    ):
        return self.down_proj(self.act_fn(gate) * up)
    if activation == "silu":
        return self.down_proj(F.swiglu(gate, up))
    return self.down_proj(F.geglu(gate, up, approximate="tanh" if activation == "gelu_tanh" else "none"))


def gpt2_parts(mlp: Any) -> str | None:
    return why_not_fused(
        mlp, [(mlp.c_fc, transposed_linear), (mlp.c_proj, transposed_linear), activation_part(mlp.act)]
    )


def gpt2_mlp(self: Any, hidden_states: Tensor) -> Tensor:
    up, down, activation = self.c_fc, self.c_proj, activation_name(self.act)
    assert activation
    return self.dropout(F.mlp(hidden_states, up.weight.t(), up.bias, down.weight.t(), down.bias, activation=activation))
