"""A race: its contestants, the check of their results, and its run."""

import argparse
import gc
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
from torch import Tensor

from benchmarks.report import OURS, Result
from benchmarks.timing import Runner, kernel_table, peak_mib, time_by_wall_clock, time_on_gpu
from fastops.monitor.recording import recorded_work


@dataclass
class Race:
    """Each runner returns a tensor or several, and ours must match all the others'."""

    name: str
    runners: dict[str, Runner]
    group: str = ""  # The races of a group get a geometric mean.
    flops: float = 0
    bytes: float = 0
    tolerance: float = 2e-2
    whole_step: bool = False  # timed by the wall clock, the host's share included
    updates: int = 0  # Each contestant takes these first, so that the check compares what they have led to.
    tolerances: dict[str, float] = field(default_factory=dict)  # for a peer that is itself further from the truth
    yardsticks: dict[str, Runner] = field(default_factory=dict)  # timed too, but they do other work
    saved_mib: dict[str, float] = field(default_factory=dict)


@dataclass
class Deferred:
    """A race whose contestants are costly to build, and are built only if it is picked."""

    name: str
    build: Callable[[str], "Race | Result"]  # a result, from one that does its own timing


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("benchmarks: no GPU was found")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="PATTERN", help="run only the races whose name matches")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for SUITE.json")
    parser.add_argument("--profile", action="store_true", help="list the kernels in SUITE.txt; this slows later races")


def random(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype).mul_(scale).requires_grad_()


def token_ids(vocabulary: int, *shape: int, device: str = "cuda") -> Tensor:
    """As skewed as text: by Zipf's law, a token's frequency is the reciprocal of its rank."""
    frequencies = torch.arange(1, vocabulary + 1, device=device).reciprocal()
    return torch.multinomial(frequencies, math.prod(shape), replacement=True).view(shape)


def work_of(run: Runner, unit: str) -> int:
    """The "flops" or "bytes" of one run, as the ops that it calls state them."""
    with recorded_work() as calls:
        run()
    return sum(getattr(work, unit) for of_op in calls.values() for work in of_op)


def forward_and_backward(
    name: str,
    functions: dict[str, Callable[..., Tensor]],
    inputs: Sequence[Tensor],
    work: tuple[float, float] | None = None,
    unit: str = "flops",
    group: str = "",
    overwriters: Collection[str] = (),
) -> Iterator[Race]:
    """A race for forward, and one for all the gradients.

    `work` replaces the ops' own figure for each. The `overwriters` get copies of the inputs and of the gradient.
    """

    def own(who: str, x: Tensor) -> Tensor:
        return x.detach().clone().requires_grad_(x.requires_grad) if who in overwriters else x

    operands = {who: [own(who, x) for x in inputs] for who in functions}
    # Backward is timed many times over one graph, so a compiled one must not reuse what it saved.
    with torch._functorch.config.patch(donated_buffer=False):
        forward: dict[str, Runner] = {who: partial(function, *operands[who]) for who, function in functions.items()}
        amount = work[0] if work else work_of(forward[OURS], unit)
        yield Race(f"{name} forward", forward, group and f"{group} forward", **{unit: amount})
        outputs = {who: run() for who, run in forward.items()}
        grad = torch.randn_like(outputs[OURS])
        backward: dict[str, Runner] = {
            who: partial(torch.autograd.grad, output, operands[who], own(who, grad), retain_graph=True)
            for who, output in outputs.items()
        }
        amount = work[1] if work else work_of(backward[OURS], unit)
        yield Race(f"{name} backward", backward, group and f"{group} backward", **{unit: amount})


def with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor | None = None) -> Runner:
    def run() -> tuple[Tensor, ...]:
        output = function(*inputs)
        return output, *torch.autograd.grad(output, inputs, grad)

    return run


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialised to one shape, which is its fastest form."""
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=False)


def _error(ours: Tensor | Sequence[Tensor], theirs: Tensor | Sequence[Tensor]) -> float:
    """The largest distance between two results, as a share of the peer's norm. It is NaN if any is."""
    errors = []
    for mine, other in zip(*([x] if isinstance(x, Tensor) else x for x in (ours, theirs)), strict=True):
        mine, other = mine.detach(), other.detach()
        wide = torch.promote_types(torch.result_type(mine, other), torch.float32)
        errors.append(float((mine - other).norm(dtype=wide) / other.norm(dtype=wide)))
    return float(torch.tensor(errors).max())


def check(race: Race) -> dict[str, float]:
    """Our error against each peer."""
    for run in race.updates * list(race.runners.values()):
        run()
    ours = race.runners[OURS]()
    errors = {who: _error(ours, run()) for who, run in race.runners.items() if who != OURS}
    if wrong := {who: each for who, each in errors.items() if not each <= race.tolerances.get(who, race.tolerance)}:
        distances = ", and ".join(f"from {who}'s by {error:.2g} of its norm" for who, error in wrong.items())
        raise AssertionError(f"{race.name}: our result differs {distances}")
    return {who: float(f"{error:.2g}") for who, error in errors.items()}


def run_race(race: Race | Deferred, profiles: list[str] | None = None) -> Result:
    if isinstance(race, Deferred):
        gc.collect()  # A model of the race before may be in a cycle.
        built = race.build(race.name)
        return built if isinstance(built, Result) else run_race(built, profiles)
    errors, runners = check(race), race.runners | race.yardsticks
    for run in runners.values():
        run(), run()
    memory = {who: round(peak_mib(run), 1) for who, run in runners.items()}
    samples = (time_by_wall_clock if race.whole_step else time_on_gpu)(runners)
    if profiles is not None:
        profiles += [f"{race.name}, {who}\n{kernel_table(run)}" for who, run in runners.items()]
    figures = {"peak_mib": memory, "errors": errors, "saved_mib": race.saved_mib}
    return Result.of(race.name, samples, race.group, race.flops, race.bytes, **figures)
