"""The feed-forward half of a transformer block.

The MLPs pass their layers' weights to one fused op. If a layer is hooked or replaced, as by an adapter, they call the
layers instead.
"""

from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.drop_in import Linear
from fastops.nn.fusable import fusable, may_fuse, parameters_of
from fastops.ops.core.checks import check_choice
from fastops.ops.elementwise.activation import ACTIVATIONS, activation
from fastops.ops.layers.mlp import Weights
from fastops.ops.matrix.mlp import gated_mlp_with_biases, mlp_of


def activate(op: str, x: Tensor, name: str) -> Tensor:
    check_choice(op, "activation", name, ACTIVATIONS)
    return activation(x, None, name, 0.0, 0.0)


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.swiglu(gate, up)


@fusable
class MLP(nn.Module):
    """`down(activation(up(x)))`."""

    def __init__(self, width: int, hidden: int, *, bias: bool = True, activation: str = "gelu_tanh") -> None:
        super().__init__()
        self.up = Linear(width, hidden, bias)
        self.down = Linear(hidden, width, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        up, down = self.up, self.down
        if may_fuse(self, [(up, Linear), (down, Linear)]):
            return mlp_of(x, Weights(None, parameters_of(up), parameters_of(down)), self.activation)
        return down(activate("nn.MLP", up(x), self.activation))


@fusable
class GatedMLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`, without biases."""

    def __init__(self, width: int, hidden: int, *, activation: str = "silu") -> None:
        super().__init__()
        self.gate = Linear(width, hidden, bias=False)
        self.up = Linear(width, hidden, bias=False)
        self.down = Linear(hidden, width, bias=False)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        layers: Any = self._modules  # Attributes would take longer than the checks.
        gate, up, down = layers["gate"], layers["up"], layers["down"]
        if may_fuse(self, [(gate, Linear), (up, Linear), (down, Linear)]):
            weights = Weights(parameters_of(gate), parameters_of(up), parameters_of(down))
            return gated_mlp_with_biases(x, weights, self.activation)
        return down(F.mul(activate("nn.GatedMLP", gate(x), self.activation), up(x)))
