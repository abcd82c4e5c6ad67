"""The steps of `any_model` under torch.compile, with our backend and optimizer against the default backend and torch's.

A compile takes minutes, so each contestant has a process. They compile side by side, and then take the GPU in turns.
"""

import argparse
import multiprocessing
import os
import re
import statistics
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
from benchmarks.harness import OURS, Result, Runner

PEER, QUICK = "compile", "no Inductor"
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


def race(name: str, contestants: dict[str, Contestant], profiles: list[str] | None) -> Result:
    losses = {who: [each.call(_measured, _loss) for _ in range(2)][-1] for who, each in contestants.items()}
    if not all(abs(loss / losses.get(PEER, losses[OURS]) - 1) <= 2e-2 for loss in losses.values()):
        raise AssertionError(f"{name}: the losses after two updates differ: {losses}")
    memory = {who: round(each.call(_measured, harness.peak_mib), 1) for who, each in contestants.items()}
    rounds = [{who: each.call(_measured, harness.wall_clock) for who, each in contestants.items()} for _ in range(3)]
    if profiles is not None:
        profiles += [f"{name}, {who}\n{x.call(_measured, harness.kernel_table)}" for who, x in contestants.items()]
    times = {who: round(statistics.median(each[who] for each in rounds), 3) for who in contestants}
    return Result(name, "backend", 0, 0, times, memory)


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
            results.append(race(name, {who: each.result() for who, each in started[name].items()}, profiles))
            print(harness.table_row(results[-1]), flush=True)
            harness.save_results(arguments.out / "backend.json", results[::-1], profiles)
        except Exception:  # The other races took too long to compile to be lost with it.
            traceback.print_exc()
        for each in started[name].values():
            if not each.exception():
                each.result().leave()
    print(*harness.group_rows(results), sep="\n")
    sys.exit(len(results) < len(names))


if __name__ == "__main__":
    main()
