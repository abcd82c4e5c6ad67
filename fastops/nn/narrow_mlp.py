"""The small network of a neural field."""

from typing import Any

from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.drop_in import Linear
from fastops.nn.feed_forward import activate
from fastops.nn.fusable import may_fuse


class NarrowMLP(nn.Module):
    """Layers from each width to the next, with `activation` between them."""

    def __init__(self, *widths: int, bias: bool = True, activation: str = "relu") -> None:
        super().__init__()
        self.layers = nn.ModuleList([Linear(widths[i - 1], widths[i], bias) for i in range(1, len(widths))])
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        if not may_fuse(self, [(layer, Linear) for layer in self.layers]):
            return self._layer_by_layer(x)
        parameters: list[Any] = [parameter for layer in self.layers for parameter in (layer.weight, layer.bias)]
        return F.narrow_mlp(x, *parameters, activation=self.activation)

    def _layer_by_layer(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(activate("nn.NarrowMLP", x, self.activation) if index else x)
        return x
