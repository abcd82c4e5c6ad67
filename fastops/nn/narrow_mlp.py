"""The small network of a neural field."""

from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.drop_in import Linear


class NarrowMLP(nn.Module):
    """Layers from each width to the next, with `activation` between them. Hooks on those layers do not run."""

    def __init__(self, *widths: int, bias: bool = True, activation: str = "relu") -> None:
        super().__init__()
        self.layers = nn.ModuleList([Linear(widths[i - 1], widths[i], bias) for i in range(1, len(widths))])
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        parameters: list[Any] = [parameter for layer in self.layers for parameter in (layer.weight, layer.bias)]
        return F.narrow_mlp(x, *parameters, activation=self.activation)
