"""An output layer that can also compute its own loss."""

from typing import Any

from torch import Tensor

from fastops import functional as F
from fastops.nn.drop_in import Linear
from fastops.nn.fusable import fusable


@fusable
class LinearCrossEntropy(Linear):
    """A `Linear` that, given targets, returns the cross-entropy instead of the logits.

    Further keywords go to `fastops.functional.linear_cross_entropy`.
    """

    def forward(self, input: Tensor, target: Tensor | None = None, **options: Any) -> Tensor:
        if target is None:
            return super().forward(input)
        return F.linear_cross_entropy(input, self.weight, target, linear_bias=self.bias, **options)
