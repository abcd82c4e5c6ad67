"""What compare measures."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastops.comparison.result import Comparison, Side
from fastops.comparison.trial import DEFAULT_BACKEND, CompiledTrial, Gradients, Trial
from fastops.monitor import devices, profile
from fastops.nn.fallback import FallbackWarning
from fastops.nn.fusable import is_plain
from fastops.ops.core.checks import complaint
from fastops.patching.walk import check_model, checked_families

_ROUNDS = 3
_WORTH_SKIPPING = 0.98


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


def compare(
    model: nn.Module,
    step: Callable[[Any], Tensor],
    *,
    skip: Iterable[str] = (),
    backend: bool | Mapping[str, Any] = False,
) -> Comparison:
    """Runs `step(model)`, which returns a loss, and its backward: stock, patched, and without each family of rules.

    The weights, gradients, buffers and global generators are left as they were found, and so is the model, patched or
    not. The step runs about 100 times. It should take the same batch each time, and leave the optimizer out.

    Args:
        skip: families of rules to switch off, as in `patch`; or the backend's rewrites.
        backend: True, or the backend's options, races `torch.compile(model, backend="fastops")` in place of `patch`,
            and the default backend beside it. That compiles the model three times, and resets torch.compile.
    """
    check_model("compare", model)
    if not callable(step):
        raise TypeError(complaint("compare", "step", f"of type {type(step).__name__}", "a function of the model"))
    if not isinstance(backend, bool | Mapping):
        raise TypeError(
            complaint("compare", "backend", repr(backend), "True, False or a dict of the backend's options")
        )
    with ExitStack() as afterwards:
        if backend is False:
            ours, trial = tuple(checked_families("compare", skip)), Trial(model, step)
        else:
            ours = (skip,) if isinstance(skip, str) else tuple(skip)
            trial = CompiledTrial(model, step, {} if backend is True else backend)
            # Dynamo keeps few graphs for one function, and then silently runs it eagerly.
            torch.compiler.reset()
            afterwards.callback(torch.compiler.reset)
        afterwards.callback(trial.snapshot.restore)
        return _compare(trial, ours)


def _compare(trial: Trial, ours: tuple[str, ...]) -> Comparison:
    stock_loss, stock_gradients = trial.results(None)
    with _rounding_otherwise(trial.model):
        noise, _ = _differences(trial.results(None)[1], stock_gradients)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        loss, gradients = trial.results(ours)
    report, is_compiled = trial.report, isinstance(trial, CompiledTrial)
    difference, worst = _differences(gradients, stock_gradients)
    del gradients, stock_gradients

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        without = {} if is_compiled else {family: (*ours, family) for family in report.replaced.values()}
        variants = [None, ours, *without.values(), *[DEFAULT_BACKEND] * is_compiled]
        # In turns, so that all share the card's temperature.
        rounds = [[trial.milliseconds(variant) for variant in variants] for _ in range(_ROUNDS)]
        times = dict(zip(variants, zip(*rounds, strict=True), strict=True))
        stock_peak, peak = trial.peak_mib(None), trial.peak_mib(ours)
        compiled = None
        if is_compiled:
            trial.become(DEFAULT_BACKEND)
            compiled = Side(
                float(trial.run()), statistics.median(times[DEFAULT_BACKEND]), trial.peak_mib(DEFAULT_BACKEND)
            )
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
        compiled=compiled,
    )
