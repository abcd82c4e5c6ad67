"""One optimizer step on the parameters of GPT-2 124M. Rates count the fewest bytes that the step must move.

Muon steps on the hidden matrices of that model and of Llama 1B, and its rate counts the products that it computes.
"""

import functools
import importlib.util
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Deferred, Race, random, work_of
from benchmarks.report import OURS
from benchmarks.timing import Runner
from fastops import models, optim

HIDDEN_MATRICES = {
    "GPT-2 124M": [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12,
    "Llama 1B": [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)] * 16,
}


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


def compact_race(name: str) -> Race:
    """Against our own step on bfloat16 state."""
    runners = {
        OURS: step(optim, "AdamW", torch.bfloat16, stochastic_rounding=True, state_bits=8 if "8-bit" in name else None),
        "plain bfloat16": step(optim, "AdamW", torch.bfloat16),
    }
    if "8-bit" in name and importlib.util.find_spec("torchao"):
        torchao = importlib.import_module("torchao.optim")
        runners["torchao"] = step(torchao, "AdamW8bit", torch.bfloat16, bf16_stochastic_round=True)
    moved = {who: work_of(run, "bytes") for who, run in runners.items()}  # All take a step, to stay level.
    # After two steps an element may be two ulps from the one that was rounded to nearest.
    return Race(name, runners, bytes=moved[OURS], tolerance=2**-7)


def muon_race(name: str, model: str, dtype: torch.dtype) -> Race:
    def runner(module: ModuleType) -> Runner:
        torch.manual_seed(0)
        # From zero, so that the check compares the updates alone.
        parameters = [torch.zeros(shape, device="cuda", dtype=dtype) for shape in HIDDEN_MATRICES[model]]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer = module.Muon(parameters)
        return lambda: (optimizer.step(), parameters)[1]

    runners = {OURS: runner(optim), "torch": runner(torch.optim)}
    flops = {who: work_of(run, "flops") for who, run in runners.items()}  # Both take a step, to stay level.
    # torch's bfloat16 iteration is itself about 2% from an exact one.
    group = "Muon, " + str(dtype).removeprefix("torch.")
    return Race(name, runners, group, flops=flops[OURS], tolerance=4e-2, whole_step=True)


def races() -> Iterator[Race | Deferred]:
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
    yield Deferred("AdamW, bfloat16 with stochastic rounding", compact_race)
    yield Deferred("AdamW, stochastic rounding and 8-bit state", compact_race)
    for dtype, suffix in ((torch.float32, ""), (torch.bfloat16, ", bfloat16")):
        for model in HIDDEN_MATRICES:
            yield Deferred(f"Muon, {model}{suffix}", functools.partial(muon_race, model=model, dtype=dtype))
