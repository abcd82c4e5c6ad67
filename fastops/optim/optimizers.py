"""The optimizers. They are always fused and capturable, so `foreach`, `fused` and `capturable` change nothing."""

import torch

from fastops.optim.base import Group, MultiTensorOptimizer, Rule


class SGD(MultiTensorOptimizer, torch.optim.SGD):  # type: ignore[misc]
    """`torch.optim.SGD`, with the further keywords `master_weights` and `max_grad_norm`."""

    def _rule(self, group: Group) -> Rule:
        buffer = "momentum_buffer" if group["momentum"] != 0 else None
        constants = (group["momentum"], group["dampening"], group["nesterov"])
        # The first step is not dampened, and only the device knows whether GradScaler let it happen.
        return Rule("sgd", constants, (buffer, None, None), counts_steps=bool(buffer and group["dampening"]))


class Adam(MultiTensorOptimizer, torch.optim.Adam):  # type: ignore[misc]
    """`torch.optim.Adam`, with the further keywords `master_weights` and `max_grad_norm`."""

    def _rule(self, group: Group) -> Rule:
        largest = "max_exp_avg_sq" if group["amsgrad"] else None
        return Rule("adam", (*group["betas"], group["eps"]), ("exp_avg", "exp_avg_sq", largest))


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW`, with the further keywords `master_weights` and `max_grad_norm`."""


class RMSprop(MultiTensorOptimizer, torch.optim.RMSprop):  # type: ignore[misc]
    """`torch.optim.RMSprop`, with the further keywords `master_weights` and `max_grad_norm`."""

    def _rule(self, group: Group) -> Rule:
        buffer, mean = "momentum_buffer" if group["momentum"] > 0 else None, "grad_avg" if group["centered"] else None
        return Rule("rmsprop", (group["alpha"], group["eps"], group["momentum"]), ("square_avg", buffer, mean))
