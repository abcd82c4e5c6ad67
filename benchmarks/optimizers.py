"""One optimizer step on the parameters of GPT-2 124M. Rates count the fewest bytes that the step must move."""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import OURS, Race, Runner, random, work_of
from fastops import models, optim


@functools.cache
def shapes() -> list[torch.Size]:
    with torch.device("meta"):
        return [parameter.shape for parameter in models.GPT(models.GPTConfig(50304)).parameters()]


def make_parameters(dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    parameters = [random(*shape, dtype=dtype, scale=0.02) for shape in shapes()]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def step(module: ModuleType, name: str, dtype: torch.dtype = torch.float32, **options: Any) -> Runner:
    parameters = make_parameters(dtype)
    optimizer = getattr(module, name)(parameters, **options)
    return lambda: (optimizer.step(), parameters)[1]


def clip_then_step() -> Runner:
    parameters = make_parameters(torch.float32)
    optimizer = torch.optim.AdamW(parameters, fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(parameters, 1.0), optimizer.step(), parameters)[2]


def step_on_float32_copies() -> Runner:
    parameters = make_parameters(torch.bfloat16)
    masters = [parameter.detach().float() for parameter in parameters]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, fused=True)

    @torch.no_grad()
    def run() -> list[Tensor]:
        torch._foreach_copy_([master.grad for master in masters], [parameter.grad for parameter in parameters])
        optimizer.step()
        torch._foreach_copy_(parameters, masters)
        return parameters

    return run


def races() -> Iterator[Race]:
    def race(name: str, runners: dict[str, Runner], tolerance: float = 1e-5) -> Race:
        moved = {who: work_of(run, "bytes") for who, run in runners.items()}  # All take a step, to stay level.
        return Race(name, runners, bytes=moved[OURS], tolerance=tolerance)

    def against_torch(name: str, peers: tuple[str, ...] = ("fused",), **options: Any) -> dict[str, Runner]:
        theirs = {peer: step(torch.optim, name, **options, **{peer: True}) for peer in peers}
        return {OURS: step(optim, name, **options), **theirs}

    yield race("AdamW", against_torch("AdamW", ("fused", "foreach")))
    yield race("AdamW, bfloat16", against_torch("AdamW", dtype=torch.bfloat16), 2e-3)
    yield race("AMSGrad", against_torch("AdamW", amsgrad=True))
    yield race("SGD with momentum", against_torch("SGD", ("fused", "foreach"), momentum=0.9))
    yield race("RMSprop", against_torch("RMSprop", ("foreach",)))
    yield race("AdamW with clipping", {OURS: step(optim, "AdamW", max_grad_norm=1.0), "fused": clip_then_step()})
    with_masters = step(optim, "AdamW", torch.bfloat16, master_weights=True)
    yield race("AdamW, bfloat16 with master weights", {OURS: with_masters, "fused": step_on_float32_copies()}, 2e-3)
