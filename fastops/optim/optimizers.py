"""The optimizers. They are always fused and capturable, so `foreach`, `fused` and `capturable` change nothing."""

from typing import Any

import torch

from fastops.optim.base import Group, MultiTensorOptimizer, Rule
from fastops.optim.state import QUANTIZED


def adam_rule(group: Group) -> Rule:
    is_quantized = group.get("state_bits") == 8
    mean, square, largest = QUANTIZED.values() if is_quantized else QUANTIZED
    keys = (mean, square, largest if group.get("amsgrad") else None)
    return Rule("adam", (*group["betas"], group["eps"]), keys, is_quantized=is_quantized)


class SGD(MultiTensorOptimizer, torch.optim.SGD):  # type: ignore[misc]
    """`torch.optim.SGD`, with the further keywords `master_weights`, `stochastic_rounding` and `max_grad_norm`."""

    def _rule(self, group: Group) -> Rule:
        buffer = "momentum_buffer" if group["momentum"] != 0 else None
        constants = (group["momentum"], group["dampening"], group["nesterov"])
        # The first step is not dampened, and only the device knows whether GradScaler let it happen.
        return Rule("sgd", constants, (buffer, None, None), counts_steps=bool(buffer and group["dampening"]))


class Adam(MultiTensorOptimizer, torch.optim.Adam):  # type: ignore[misc]
    """`torch.optim.Adam`, with the further keywords of every optimizer here, and `state_bits`."""

    def __init__(
        self,
        *args: Any,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        state_bits: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.update(master_weights=master_weights, max_grad_norm=max_grad_norm)
        super().__init__(*args, stochastic_rounding=stochastic_rounding, **kwargs)
        self._add_options(state_bits=state_bits)

    def _rule(self, group: Group) -> Rule:
        return adam_rule(group)


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW`, with the further keywords of every optimizer here, and `state_bits`."""


class RMSprop(MultiTensorOptimizer, torch.optim.RMSprop):  # type: ignore[misc]
    """`torch.optim.RMSprop`, with the further keywords `master_weights`, `stochastic_rounding` and `max_grad_norm`."""

    def _rule(self, group: Group) -> Rule:
        buffer, mean = "momentum_buffer" if group["momentum"] > 0 else None, "grad_avg" if group["centered"] else None
        return Rule("rmsprop", (group["alpha"], group["eps"], group["momentum"]), ("square_avg", buffer, mean))
