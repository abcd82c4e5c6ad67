"""The steps of `any_model` under torch.compile, with our backend and optimizer against the default backend and torch's.

A compile takes minutes. `python -m benchmarks.backend [PATTERN]` first fills the compiler's cache, with a process for
each contestant, and then races. It also times each first step, which is a cold one if that cache was empty.
"""

import copy
import importlib.util
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn

import fastops
from benchmarks.any_model import WORKLOADS, Workload, training_step, unet
from benchmarks.harness import OURS, Deferred, Race, Runner, require_gpu

PEER, QUICK = "compile", "fastops without Inductor"
_COMPILERS: dict[str, Callable[..., Any]] = {
    OURS: partial(torch.compile, backend=fastops.backend.compile_graph),
    PEER: torch.compile,
    QUICK: partial(torch.compile, backend=fastops.backend.compile_graph, options={"inductor": False}),
}
_AT_ONCE = 6  # Each process holds a model and its activations.


def _names() -> list[str]:
    return [name for name, build in WORKLOADS.items() if build is not unet or importlib.util.find_spec("diffusers")]


def _workload(name: str) -> Workload:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with torch.device("cuda"):
        return WORKLOADS[name]()


def _step(workload: Workload, model: nn.Module, who: str) -> Runner:
    return training_step(workload, _COMPILERS[who](model.train()), torch.optim if who == PEER else fastops.optim)


def race(name: str) -> Race:
    torch.compiler.reset()
    workload = _workload(name)
    runners = {who: _step(workload, copy.deepcopy(workload.model), who) for who in _COMPILERS}
    for run in runners.values():
        run()
    return Race(name, runners, group="backend", whole_step=True)


def races() -> Iterator[Deferred]:
    return (Deferred(name, race) for name in _names())


def first_step(name: str, who: str) -> None:
    workload = _workload(name)
    start = time.perf_counter()
    float(_step(workload, workload.model, who)())
    print(f"{name}, {who}: the first step took {time.perf_counter() - start:.1f} s", flush=True)


def main(pattern: str = "") -> None:
    require_gpu()
    jobs = [(name, who) for name in _names() if re.search(pattern, name) for who in _COMPILERS]
    program = "import sys, benchmarks.backend; benchmarks.backend.first_step(*sys.argv[1:])"
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(lambda job: subprocess.run([sys.executable, "-c", program, *job], check=True), jobs))
    subprocess.run([sys.executable, "-m", "benchmarks", "backend", "--only", pattern], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
