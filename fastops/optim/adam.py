"""Adam and AdamW."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastops.ops.checks import check_floats, complaint
from fastops.ops.multi_tensor import adam_step, mark_modified

_STATE_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")


class Adam(torch.optim.Adam):
    """`torch.optim.Adam` with one update kernel for each group, device and dtype.

    It is always fused and capturable, so `foreach`, `fused` and `capturable` change nothing.
    """

    # GradScaler then hands over its scale and its overflow flag, rather than reading them on the host.
    _step_supports_amp_scaling = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for parameter, values in self.state.items():
            if "step" in values:
                values["step"] = torch.as_tensor(values["step"]).to(parameter.device, torch.float32, copy=True)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            # Everything is gathered and checked first, so that a bad group leaves the others untouched.
            updates = [(group, *item) for group in self.param_groups for item in self._gather(group).items()]
            for group, device, lists in updates:
                self._update(group, device, lists)
        return loss

    def _gather(self, group: dict[str, Any]) -> dict[torch.device, list[list[Tensor]]]:
        """For each device: the parameters, their gradients, and a list for each of _STATE_KEYS."""
        op = "optim." + type(self).__name__
        if group["differentiable"]:
            raise NotImplementedError(complaint(op, "differentiable", True, "False"))
        keys = [key for key in _STATE_KEYS if group["amsgrad"] or key != "max_exp_avg_sq"]
        by_device: dict[torch.device, list[list[Tensor]]] = defaultdict(lambda: [[] for _ in range(6)])
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            check_floats(op, gradient=parameter.grad)
            state, lists = self.state[parameter], by_device[parameter.device]
            lists[0].append(parameter)
            lists[1].append(parameter.grad)
            for key in keys:
                if key not in state:
                    state[key] = (
                        parameter.new_zeros((), dtype=torch.float32) if key == "step" else torch.zeros_like(parameter)
                    )
                lists[2 + _STATE_KEYS.index(key)].append(state[key])
        return by_device

    def _update(self, group: dict[str, Any], device: torch.device, lists: list[list[Tensor]]) -> None:
        lr = group["lr"]
        # A learning rate on the GPU stays there, so that a captured step follows its schedule.
        on_device = isinstance(lr, Tensor) and (not lr.is_cpu or device.type == "cpu")
        scaling = [getattr(self, name, None) for name in ("grad_scale", "found_inf")]
        adam_step(
            *lists,
            *((0.0, lr.to(device)) if on_device else (float(lr), None)),
            *[float(beta) for beta in group["betas"]],
            group["eps"],
            group["weight_decay"],
            group["decoupled_weight_decay"],
            group["maximize"],
            *[None if value is None else value.to(device, torch.float32) for value in scaling],
        )
        mark_modified(lists[0])


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW` with one update kernel for each group, device and dtype."""
