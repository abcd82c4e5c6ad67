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

import fastops
from benchmarks import harness
from benchmarks.any_model import WORKLOADS, installed_workloads, training_step
from benchmarks.harness import OURS, Result, Runner

PEER, QUICK = "compile", "no Inductor"
_COMPILERS: dict[str, Callable[..., Any]] = {
    OURS: partial(torch.compile, backend=fastops.backend.compile_graph),
    PEER: torch.compile,
    QUICK: partial(torch.compile, backend=fastops.backend.compile_graph, options={"inductor": False}),
}
_GIB_TO_COMPILE = 10  # A step holds its activations while its backward compiles.
_step: Runner  # of this process's contestant


def _first_step(name: str, who: str) -> float:
    global _step
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with torch.device("cuda"):
        workload = WORKLOADS[name]()
    model = _COMPILERS[who](workload.model.train())
    _step = training_step(workload, model, torch.optim if who == PEER else fastops.optim)
    start = time.perf_counter()
    float(_step())
    seconds = time.perf_counter() - start
    torch.cuda.empty_cache()
    return seconds


def _loss() -> float:
    return float(_step())


def _measured(measure: Callable[[Runner], Any]) -> Any:
    return measure(_step)


class Contestant:
    def __init__(self, name: str, who: str) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        print(f"{name}, {who}: the first step took {self.call(_first_step, name, who):.1f} s", flush=True)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._process.submit(function, *arguments).result()

    def leave(self) -> None:
        self._process.shutdown(wait=False)


def race(name: str, contestants: dict[str, Contestant], profiles: list[str] | None) -> Result:
    losses = {who: [each.call(_loss) for _ in range(2)][-1] for who, each in contestants.items()}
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

    names = [name for name in installed_workloads() if re.search(arguments.only, name)]
    at_once = min(os.cpu_count() or 1, torch.cuda.get_device_properties(0).total_memory // (_GIB_TO_COMPILE << 30))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    with ThreadPoolExecutor(max(1, at_once)) as pool:
        # The last workloads compile longest.
        started = {n: {who: pool.submit(Contestant, n, who) for who in _COMPILERS if runs(n, who)} for n in names[::-1]}

    results, profiles = [], [] if arguments.profile else None
    for name in names:
        try:
            results.append(race(name, {who: each.result() for who, each in started[name].items()}, profiles))
            print(harness.table_row(results[-1]), flush=True)
        except Exception:  # The other races took too long to compile to be lost with it.
            traceback.print_exc()
        for each in started[name].values():
            if not each.exception():
                each.result().leave()
    harness.report(arguments.out / "backend.json", results, profiles)
    sys.exit(len(results) < len(names))


if __name__ == "__main__":
    main()
