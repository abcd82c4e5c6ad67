"""The runs of compare. Each starts from the same weights, buffers and generators."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastops.comparison.result import Comparison, Side
from fastops.comparison.snapshot import Snapshot
from fastops.monitor import devices, profile
from fastops.nn.fallback import FallbackWarning
from fastops.nn.fusable import is_plain
from fastops.ops.core.checks import complaint
from fastops.optim.shards import local
from fastops.patching import Report, patch, unpatch
from fastops.patching.walk import check_model, checked_families

Gradients = dict[str, Tensor]
# The families to skip, or None for the stock model.
Variant = tuple[str, ...] | None

_ROUNDS, _STEPS = 3, 3
_WORTH_SKIPPING = 0.98


class _Trial:
    def __init__(self, model: nn.Module, step: Callable[[Any], Tensor]) -> None:
        self.model, self.step, self.snapshot = model, step, Snapshot(model)
        on_gpu = [tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda]
        self.device = devices.resolve(on_gpu[0] if on_gpu else "cpu")

    def become(self, variant: Variant) -> Report:
        self.snapshot.rewind()
        unpatch(self.model)
        return Report() if variant is None else patch(self.model, skip=variant)

    def run(self) -> Tensor:
        self.model.zero_grad()
        loss = self.step(self.model)
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            got = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"of type {type(loss).__name__}"
            raise TypeError(complaint("compare", "what step returns", got, "the loss, as a tensor of one element"))
        if loss.requires_grad and all(parameter.grad is None for parameter in self.model.parameters()):
            loss.backward()
        return loss.detach()

    def results(self, variant: Variant) -> tuple[float, Gradients]:
        self.become(variant)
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


def _switch_off_dropout(model: nn.Module) -> None:
    """That which patch moves, and which then draws other masks. Any other draws the same ones in both runs."""
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):
            module.p = 0.0
        if isinstance(vars(module).get("attention_dropout"), float):
            vars(module)["attention_dropout"] = 0.0


@contextmanager
def _rounding_otherwise(model: nn.Module) -> Iterator[None]:
    """Moves each layer's results by up to a rounding step, as other kernels would. Some models amplify that greatly."""

    def nudge(seed: int, module: nn.Module, inputs: Any, y: Any) -> Any:
        if not is_plain(y):
            return None
        generator, step = torch.Generator(y.device).manual_seed(seed), torch.finfo(y.dtype).eps
        shares = torch.empty_like(y).uniform_(-step, step, generator=generator)
        return y + shares.mul_(y.detach()).nan_to_num_(0, 0, 0)

    with ExitStack() as hooks:
        for seed, module in enumerate(model.modules()):
            if any(parameter is not None for parameter in module._parameters.values()):
                hooks.enter_context(module.register_forward_hook(partial(nudge, seed)))
        yield


def _differences(gradients: Gradients, stock: Gradients) -> tuple[float | None, tuple[str, float] | None]:
    """In all, and of the parameter that adds most. A gradient that one side lacks counts as zeros."""
    errors, sizes, zero = {}, {}, torch.zeros(())
    for name in gradients.keys() | stock.keys():
        ours, theirs = (side.get(name, zero) for side in (gradients, stock))
        errors[name], sizes[name] = (float(_widened(x).norm()) for x in (_widened(ours) - theirs, theirs))
    if not errors:
        return None, None
    worst = max(errors, key=lambda name: (math.isnan(errors[name]), errors[name], name))
    total = _ratio(math.hypot(*errors.values()), math.hypot(*sizes.values()))
    return total, (worst, _ratio(errors[worst], sizes[worst]))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _ratio(error: float, size: float) -> float:
    return error / size if size else error and math.inf


def compare(model: nn.Module, step: Callable[[Any], Tensor], *, skip: Iterable[str] = ()) -> Comparison:
    """Runs `step(model)`, which returns a loss, and its backward: stock, patched, and without each family of rules.

    The weights, gradients, buffers and global generators are left as they were found, and so is the model, patched or
    not. The step runs about 100 times. It should take the same batch each time, and leave the optimizer out.

    Args:
        skip: families of rules to switch off, as in `patch`.
    """
    check_model("compare", model)
    if not callable(step):
        raise TypeError(complaint("compare", "step", f"of type {type(step).__name__}", "a function of the model"))
    ours, trial = tuple(checked_families("compare", skip)), _Trial(model, step)
    try:
        return _compare(trial, ours)
    finally:
        trial.snapshot.restore()


def _compare(trial: _Trial, ours: tuple[str, ...]) -> Comparison:
    stock_loss, stock_gradients = trial.results(None)
    with _rounding_otherwise(trial.model):
        noise, _ = _differences(trial.results(None)[1], stock_gradients)
    report = trial.become(ours)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        loss, gradients = trial.results(ours)
    difference, worst = _differences(gradients, stock_gradients)
    del gradients, stock_gradients

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        without = {family: (*ours, family) for family in dict.fromkeys(report.replaced.values())}
        variants = [None, ours, *without.values()]
        # In turns, so that all share the card's temperature.
        rounds = [[trial.milliseconds(variant) for variant in variants] for _ in range(_ROUNDS)]
        times = dict(zip(variants, zip(*rounds, strict=True), strict=True))
        stock_peak, peak = trial.peak_mib(None), trial.peak_mib(ours)
        trial.become(ours)
        with profile(trial.device) as profiled:
            trial.run()

    busy = sum(row.milliseconds for row in profiled.rows)
    return Comparison(
        device=devices.name_of(trial.device),
        stock=Side(stock_loss, statistics.median(times[None]), stock_peak),
        patched=Side(loss, statistics.median(times[ours]), peak),
        gradient_difference=difference,
        gradient_noise=noise,
        worst_gradient=worst,
        share_ours=sum(row.milliseconds for row in profiled.rows if row.is_ours) / (busy or 1),
        left_on_pytorch=[row for row in profiled.rows if not row.is_ours],
        better_skipped={
            family: statistics.median(times[variant])
            for family, variant in without.items()
            if max(times[variant]) < _WORTH_SKIPPING * min(times[ours])
        },
        fallbacks=[str(each.message).removeprefix("fastops: ") for each in caught if each.category is FallbackWarning],
        report=report,
    )
