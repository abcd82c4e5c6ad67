"""Runs a step on one variant of a model after another. Each starts from the same weights, buffers and generators."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastops import backend
from fastops.backend.outcome import history
from fastops.comparison.snapshot import Snapshot
from fastops.monitor import devices
from fastops.ops.core.checks import complaint
from fastops.optim.shards import local
from fastops.patching import patch, unpatch

Gradients = dict[str, Tensor]
# The families or the rewrites to skip; None for the stock model; or DEFAULT_BACKEND.
Variant = tuple[str, ...] | str | None
DEFAULT_BACKEND = "inductor"

_STEPS = 3


class Trial:
    def __init__(self, model: nn.Module, step: Callable[[Any], Tensor]) -> None:
        self.model, self.step, self.snapshot = model, step, Snapshot(model)
        self.callable: Any = model
        self.report: Any = None
        on_gpu = [tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda]
        self.device = devices.resolve(on_gpu[0] if on_gpu else "cpu")

    def become(self, variant: Variant, is_checked: bool = False) -> None:
        self.snapshot.rewind()
        unpatch(self.model)
        if variant is not None:
            self.report = patch(self.model, skip=variant)

    def run(self) -> Tensor:
        self.model.zero_grad()
        loss = self.step(self.callable)
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            got = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"of type {type(loss).__name__}"
            raise TypeError(complaint("compare", "what step returns", got, "the loss, as a tensor of one element"))
        if loss.requires_grad and all(parameter.grad is None for parameter in self.model.parameters()):
            loss.backward()
        return loss.detach()

    def results(self, variant: Variant) -> tuple[float, Gradients]:
        self.become(variant, is_checked=True)
        _switch_off_dropout(self.model)
        loss = float(self.run())
        gradients = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        return loss, {name: local(gradient).to_dense().cpu() for name, gradient in gradients.items()}

    def milliseconds(self, variant: Variant) -> float:
        self.become(variant)
        self.run()
        start = self._now()
        for _ in range(_STEPS):
            self.run()
        return (self._now() - start) * 1e3 / _STEPS

    def peak_mib(self, variant: Variant) -> float | None:
        if self.device.type != "cuda":
            return None
        self.become(variant)
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        self.run()
        return (torch.cuda.max_memory_allocated(self.device) - before) / 2**20

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


class CompiledTrial(Trial):
    def __init__(self, model: nn.Module, step: Callable[[Any], Tensor], options: Mapping[str, Any]) -> None:
        super().__init__(model, step)
        self.options = options

    def become(self, variant: Variant, is_checked: bool = False) -> None:
        super().become(None)
        if not isinstance(variant, tuple):
            self.callable = torch.compile(self.model, backend=variant) if variant else self.model
            return
        # Inductor has random numbers of its own, as for stochastic depth.
        same_draws = {"fallback_random": True} if is_checked and self.options.get("inductor", True) else {}
        options = {**self.options, **same_draws, **({"skip": variant} if variant else {})}
        self.callable = torch.compile(self.model, backend=backend.compile_graph, options=options)

    def results(self, variant: Variant) -> tuple[float, Gradients]:
        earlier = backend.report(clear=True)
        try:
            return super().results(variant)
        finally:
            self.report = backend.report(clear=True)
            history.extend(earlier)


def _switch_off_dropout(model: nn.Module) -> None:
    """That which our ops take over, and which then draws other masks. Any other draws the same ones in both runs."""
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):
            module.p = 0.0
        for name, rate in list(vars(module).items()):
            if "dropout" in name and isinstance(rate, float):
                vars(module)[name] = 0.0
