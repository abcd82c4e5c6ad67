"""A mixture of experts, with its router."""

from typing import Any

import torch
from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.drop_in import Linear
from fastops.ops.core.checks import check_choice, complaint
from fastops.ops.core.copy import as_rows
from fastops.ops.core.dtypes import accumulator
from fastops.ops.elementwise.activation import ACTIVATIONS
from fastops.ops.elementwise.fork import fork
from fastops.ops.experts.routing import top_k_experts


class MoE(nn.Module):
    """Sends each token to the `top_k` of `experts` gated MLPs that its router finds likeliest, and sums their results.

    The weights of that sum are the router's probabilities, which add up to 1 over the chosen experts if `normalize`.
    With one expert for each token that leaves the router no gradient, so by default it is done only for more.

    The balancing loss is `balancing_weight * experts * sum(share * probability)`, with each expert's share of the
    choices and its mean probability. An even routing makes it `balancing_weight`.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        top_k: int = 2,
        *,
        activation: str = "silu",
        normalize: bool | None = None,
        balancing_weight: float = 0.01,
    ) -> None:
        super().__init__()
        check_choice("nn.MoE", "activation", activation, ACTIVATIONS)
        if not 1 <= top_k <= experts:
            raise ValueError(complaint("nn.MoE", "top_k", top_k, f"1 to the number of experts, {experts}"))
        self.top_k, self.activation, self.balancing_weight = top_k, activation, balancing_weight
        self.normalize = top_k > 1 if normalize is None else normalize
        self.router = Linear(width, experts, bias=False)
        self.gate_up = nn.Parameter(torch.empty(experts, 2 * hidden, width))
        self.down = nn.Parameter(torch.empty(experts, width, hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as linear layers do."""
        for weight in (self.gate_up, self.down):
            bound = max(weight.shape[2], 1) ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor, *, return_balancing_loss: bool = False) -> Any:
        """The result, and on request the balancing loss, which is the caller's to add."""
        for_router, x = fork(x)
        logits = as_rows(self.router(for_router))
        probabilities = for_loss = F.softmax(logits, -1, dtype=accumulator(logits.dtype))
        if return_balancing_loss:
            probabilities, for_loss = fork(probabilities)
        mark = self.balancing_weight * logits.shape[1] / self.top_k
        weights, ids, chosen = top_k_experts(probabilities, self.top_k, self.normalize, float(mark))
        slots = (*x.shape[:-1], self.top_k)
        y = F.moe(x, self.gate_up, self.down, ids.view(slots), weights.view(slots), activation=self.activation)
        return (y, F.sum(F.mul(F.mean(chosen, 0), F.mean(for_loss, 0)))) if return_balancing_loss else y

    def extra_repr(self) -> str:
        experts, width, hidden = self.down.shape
        return f"width={width}, hidden={hidden}, experts={experts}, top_k={self.top_k}"
