"""The feed-forward half of a transformer block.

The MLPs pass their layers' weights to one fused op, so hooks on those layers do not run.
"""

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.drop_in import Linear


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.swiglu(gate, up)


class MLP(nn.Module):
    """`down(activation(up(x)))`."""

    def __init__(self, width: int, hidden: int, *, bias: bool = True, activation: str = "gelu_tanh") -> None:
        super().__init__()
        self.up = Linear(width, hidden, bias)
        self.down = Linear(hidden, width, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return F.mlp(x, self.up.weight, self.up.bias, self.down.weight, self.down.bias, activation=self.activation)


class GatedMLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`, without biases."""

    def __init__(self, width: int, hidden: int, *, activation: str = "silu") -> None:
        super().__init__()
        self.gate = Linear(width, hidden, bias=False)
        self.up = Linear(width, hidden, bias=False)
        self.down = Linear(hidden, width, bias=False)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return F.gated_mlp(x, self.gate.weight, self.up.weight, self.down.weight, activation=self.activation)
