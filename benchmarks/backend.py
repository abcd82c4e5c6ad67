"""The steps of `any_model` under torch.compile, with our backend and optimizer against the default backend and torch's.

A compile takes minutes, so each contestant has a process. They compile side by side, and then take the GPU in turns.
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch._functorch.config

import fastops
from benchmarks import harness
from benchmarks.any_model import WORKLOADS, fastest_settings, installed_workloads, training_step
from benchmarks.report import OURS, Result, group_rows, save_results, table_row
from benchmarks.timing import Runner, kernel_table, peak_mib, wall_clock

PEER, QUICK = "compile", "without Inductor"
_COMPILERS: dict[str, Callable[..., Any]] = {
    OURS: partial(torch.compile, backend=fastops.backend.compile_graph),
    PEER: torch.compile,
    QUICK: partial(torch.compile, backend=fastops.backend.compile_graph, options={"inductor": False}),
}
_PATIENCE_SECONDS = 600
_step: Runner  # of this process's contestant


def _first_step(name: str, who: str) -> float:
    global _step
    torch.manual_seed(0)
    # Otherwise a step holds its activations while its backward compiles.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    with torch.device("cuda"):
        workload = WORKLOADS[name]()
    model = _COMPILERS[who](workload.model.train())
    _step = training_step(workload, model, torch.optim if who == PEER else fastops.optim)
    start = time.perf_counter()
    while not (fitted := _fits(_step)) and time.perf_counter() - start < _PATIENCE_SECONDS:
        model.zero_grad()
        torch.cuda.empty_cache()
        time.sleep(3)
    if not fitted:
        raise MemoryError(f"{name}, {who}: the GPU has no room for a step")
    seconds = time.perf_counter() - start
    torch.cuda.empty_cache()
    return seconds


def _fits(step: Runner) -> bool:
    """Other processes may be taking their first steps."""
    try:
        _loss(step)
    except RuntimeError as error:  # Inductor calls our ops directly, and they cannot raise torch's own type.
        if "out of memory" not in str(error):
            raise
        return False
    return True


def _loss(step: Runner) -> float:
    return float(step())


def _measured(measure: Callable[[Runner], Any]) -> Any:
    return measure(_step)


def _within_settings(function: Callable[..., Any], *arguments: Any) -> Any:
    with fastest_settings():
        return function(*arguments)


class Contestant:
    def __init__(self, name: str, who: str) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        print(f"{name}, {who}: the first step took {self.call(_first_step, name, who):.1f} s", flush=True)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._process.submit(_within_settings, function, *arguments).result()

    def leave(self) -> None:
        self._process.shutdown(wait=False)


def race(name: str, contestants: dict[str, Contestant], profiles: list[str] | None) -> list[Result]:
    """A result for each contestant of ours."""
    losses = {who: [each.call(_measured, _loss) for _ in range(2)][-1] for who, each in contestants.items()}
    errors = {who: abs(loss / losses.get(PEER, losses[OURS]) - 1) for who, loss in losses.items()}
    if not all(error <= 2e-2 for error in errors.values()):
        raise AssertionError(f"{name}: the losses after two updates differ: {losses}")
    memory = {who: round(each.call(_measured, peak_mib), 1) for who, each in contestants.items()}
    rounds = [{who: each.call(_measured, wall_clock) for who, each in contestants.items()} for _ in range(3)]
    if profiles is not None:
        profiles += [f"{name}, {who}\n{each.call(_measured, kernel_table)}" for who, each in contestants.items()]

    def result(label: str, group: str, ours: str) -> Result:
        sides = {side: who for side, who in ((OURS, ours), (PEER, PEER)) if who in contestants}
        samples = {side: [each[who] for each in rounds] for side, who in sides.items()}
        peaks = {side: memory[who] for side, who in sides.items()}
        distance = {PEER: float(f"{errors[ours]:.2g}")} if PEER in sides else {}
        return Result.of(label, samples, group, peak_mib=peaks, errors=distance)

    quick = [result(f"{name}, {QUICK}", QUICK, QUICK)] if QUICK in contestants else []
    return [result(name, "backend", OURS), *quick]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    harness.add_arguments(parser)
    parser.add_argument("--quick", default="", metavar="PATTERN", help="the races that also run without Inductor")
    parser.add_argument("--no-peer", action="store_true", help="time ours alone, while tuning")
    arguments = parser.parse_args()
    harness.require_gpu()
    arguments.out.mkdir(parents=True, exist_ok=True)

    def runs(name: str, who: str) -> bool:
        return {PEER: not arguments.no_peer, QUICK: bool(re.search(arguments.quick, name))}.get(who, True)

    # The last workloads compile longest, and the first take most memory.
    names = [name for name in installed_workloads()[::-1] if re.search(arguments.only, name)]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        started = {n: {who: pool.submit(Contestant, n, who) for who in _COMPILERS if runs(n, who)} for n in names}

    results, profiles = [], [] if arguments.profile else None
    for name in names:
        try:
            latest = race(name, {who: each.result() for who, each in started[name].items()}, profiles)
            print(*map(table_row, latest), sep="\n", flush=True)
            results = latest + results
            save_results(arguments.out / "backend.json", results, profiles)
        except Exception:  # The other races took too long to compile to be lost with it.
            traceback.print_exc()
        for each in started[name].values():
            if not each.exception():
                each.result().leave()
    print(*group_rows(results), sep="\n")
    sys.exit(not set(names) <= {result.name for result in results})


if __name__ == "__main__":
    main()
