"""Forwards for the norms, embeddings, activations and MLPs of transformers."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import activations

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import Part, is_plain, may_fuse, why_not_fused
from fastops.ops.core.checks import check_shape
from fastops.ops.core.dtypes import result_dtype
from fastops.ops.core.layer import node_for
from fastops.ops.layers import mlp as mlp_layer
from fastops.patching import layers
from fastops.patching.huggingface import linears
from fastops.patching.huggingface.linears import (
    check_weights,
    child,
    halves_of,
    linear,
    linear_parts,
    product_dtype,
    weights_of,
)
from fastops.patching.huggingface.reading.mlp import Mlp, mlp_form
from fastops.patching.huggingface.reading.norm import norm_form
from fastops.patching.layers import activation_name, activation_part


def norm(self: Any, x: Tensor) -> Tensor:
    form = norm_form(self)
    weight, bias = self.weight if form.has_weight else None, self.bias if form.has_bias else None
    dtype = x.dtype if weight is None else form.result_dtype(x.dtype, weight.dtype)
    if form.centered:
        return F.layer_norm(x, x.shape[-1:], weight, bias, form.eps, out_dtype=dtype)
    return F.rms_norm(x, x.shape[-1:], weight, form.eps, casting=form.casting(), out_dtype=dtype)


def norm_part(module: Any) -> Part:
    return module, nn.LayerNorm if isinstance(module, torch.nn.LayerNorm) and layers.kind_of(
        module
    ) is not norm else norm


def scaled_embedding(self: Any, input_ids: Tensor) -> Tensor:
    return F.mul(nn.Embedding.forward(self, input_ids), F.cast(self.embed_scale, self.weight.dtype))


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
FUSED_ACTIVATIONS = (*ACTIVATIONS, torch.nn.ReLU, torch.nn.SiLU, torch.nn.GELU)
_FUNCTIONS: dict[str, Any] = {
    "F.silu": F.silu,
    "F.relu": F.relu,
    "F.gelu": F.gelu,
    "F.gelu_tanh": lambda x: F.gelu(x, "tanh"),
}


def other_activation(module: Any) -> str | None:
    """Two of the GELUs call whatever their `act` is."""
    act, is_tanh = module.__dict__.get("act"), isinstance(module, activations.GELUTanh)
    if isinstance(act, functools.partial) and is_tanh and act.keywords == {"approximate": "tanh"}:
        act, is_tanh = act.func, False
    is_written_out = getattr(act, "__name__", None) == ("_gelu_tanh_python" if is_tanh else "_gelu_python")
    is_stock = act is None or is_written_out or (act is torch.nn.functional.gelu and not is_tanh)
    return None if is_stock else "its act is another function"


def call_in_turn(module: Any, callees: tuple[str | float, ...], x: Tensor) -> Tensor:
    for callee in callees:
        x = child(module, callee)(x) if isinstance(callee, str) else F.dropout(x, callee)
    return x


def idle_parts(module: Any, names: tuple[str, ...]) -> list[Part]:
    """Dropouts that do nothing now, and that we do not call."""
    return [(child(module, name), nn.Dropout) for name in names]


def is_known_mlp(mlp: Any) -> bool:
    if not mlp_form.knows(mlp):
        return False
    name = mlp_form(mlp).activation
    return name in _FUNCTIONS or isinstance(child(mlp, name), FUSED_ACTIVATIONS)


def mlp_parts(mlp: Any) -> str | None:
    form = mlp_form(mlp)
    activation = [] if form.activation in _FUNCTIONS else [activation_part(child(mlp, form.activation))]
    return why_not_fused(mlp, activation + idle_parts(mlp, form.idle))


def activation_of(mlp: Any, form: Mlp) -> Any:
    return form.activation[2:] if form.activation in _FUNCTIONS else activation_name(child(mlp, form.activation))


def mlp_linears(mlp: Any, form: Mlp) -> list[Part]:
    return linear_parts(mlp, None if form.gate == form.up else form.gate, form.up, form.down)


def mlp_weights(mlp: Any, form: Any, x: Tensor, dtype: torch.dtype) -> Any:
    """Checked, for an input like `x` in that dtype."""
    up, down = weights_of(child(mlp, form.up)), weights_of(child(mlp, form.down))
    if form.gate == form.up:
        gate, up = halves_of(up)[:: 1 if form.is_gate_first else -1]
    else:
        gate = form.gate and weights_of(child(mlp, form.gate))
    check_weights(x, x.shape[-1], dtype, gate, up)
    check_weights(x, up.weight.shape[0], dtype, down)
    if gate:
        check_shape("gated_mlp", "w_up", up.weight, gate.weight.shape)
    return mlp_layer.Weights(gate, up, down)


def _hidden(mlp: Any, form: Mlp, x: Tensor) -> Tensor:
    """Between layers that must be called, the gate is still one kernel."""
    name, activate = activation_of(mlp, form), _FUNCTIONS.get(form.activation) or child(mlp, form.activation)
    if form.gate is None:
        return activate(child(mlp, form.up)(x))
    if form.gate == form.up:
        gate, up = child(mlp, form.up)(x).chunk(2, -1)[:: 1 if form.is_gate_first else -1]
    else:
        gate, up = child(mlp, form.gate)(x), child(mlp, form.up)(x)
    is_usual = is_plain(gate) and is_plain(up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)
    if name.startswith("relu") or not is_usual:
        return activate(gate) * up
    if name == "silu":
        return F.swiglu(gate, up)
    return F.geglu(gate, up, approximate="tanh" if name == "gelu_tanh" else "none")


def mlp(self: Any, x: Tensor) -> Tensor:
    form = mlp_form(self)
    if not may_fuse(self, mlp_linears(self, form)):
        return call_in_turn(self, (form.down, *form.after) if form.down else (), _hidden(self, form, x))
    if form.down is None:
        return linear(x, weights_of(child(self, form.up)), activation=activation_of(self, form))
    return call_in_turn(self, form.after, fused_mlp(self, form, x))


def fused_mlp(mlp: Any, form: Mlp, x: Tensor) -> Tensor:
    dtype = product_dtype(x)
    weights = mlp_weights(mlp, form, x, dtype)
    node = node_for(mlp_layer.gated_mlp if form.gate else mlp_layer.mlp, *weights)
    return node(x, None, weights, mlp_layer.Options(activation_of(mlp, form), dtype), dtype)


# The pickles of fastops 0.1 name these.
llama_norm = gemma_norm = norm
gated_mlp = gpt2_mlp = mlp
transposed_linear = linears.transposed_linear
