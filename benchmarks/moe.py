"""Grouped products against torch's, the expert layer against transformers' and Liger's, and steps of expert models."""

import copy
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastops
from benchmarks import patched
from benchmarks.harness import (
    Deferred,
    Race,
    compiled,
    forward_and_backward,
    random,
    token_ids,
    with_gradients,
    work_of,
)
from benchmarks.report import OURS
from fastops import functional as F

# Rows, n, k and groups.
PRODUCTS = [(131072, 1536, 2048, 128), (32768, 14336, 4096, 8)]
TOKENS = (4, 4096)
ROUTINGS = {"even routing": 0, "skewed routing": 1}
_SIZES = {"vocab_size": 32000, "hidden_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 32, "head_dim": 128}
_SIZES |= {"num_key_value_heads": 4}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-MoE": {
        "model_type": "qwen3_moe",
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "Mixtral": {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 7168},
}


def random_routing(tokens: int, experts: int, k: int, skew: float = 0) -> tuple[Tensor, Tensor]:
    """The ids and the weights. Expert e is liked in proportion to (e + 1) ** -skew, in a shuffled order."""
    liking = torch.randperm(experts, device="cuda").add(1.0).pow(-skew)
    ids = torch.multinomial(liking.expand(tokens, -1), k)
    return ids, torch.randn(tokens, k, device="cuda").softmax(1).bfloat16().requires_grad_()


def product_races(rows: int, n: int, k: int, groups: int, is_even: bool) -> Iterator[Race]:
    ids = torch.arange(rows, device="cuda") % groups if is_even else torch.randint(groups, (rows,), device="cuda")
    ends = ids.bincount(minlength=groups).cumsum(0, dtype=torch.int32)
    products = {OURS: F.grouped_mm, "torch": torch.nn.functional.grouped_mm}
    functions: dict[str, Callable[..., Tensor]] = {
        who: lambda x, w, product=product: product(x, w.mT, offs=ends) for who, product in products.items()
    }
    inputs, name = [random(rows, k), random(groups, n, k, scale=k**-0.5)], f"{rows}x{n}x{k} in {groups}"
    yield from forward_and_backward(f"{name} {'even' if is_even else 'random'}", functions, inputs, group="grouped_mm")


def saved_mib(function: Callable[..., Tensor], inputs: list[Tensor]) -> float:
    """What a call keeps for backward, beside the weights, which are the last two inputs."""
    storages = {}

    def note(x: Tensor) -> Tensor:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        kept = function(*inputs)
    for weight in inputs[-2:]:
        storages.pop(weight.data_ptr(), None)
    del kept
    return sum(storages.values()) / 2**20


def layer_race(name: str, skew: float, peers: tuple[str, ...]) -> Race:
    """transformers' other implementations that need no download wait for the host, or copy a weight for each slot."""
    from transformers import AutoConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = AutoConfig.for_model(**_SIZES, **MODELS["Qwen3-MoE"], experts_implementation="grouped_mm")
    with torch.device("cuda"):
        stock = Qwen3MoeExperts(config).bfloat16()
    for weight in stock.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[2] ** -0.5)
    x = random(TOKENS[0] * TOKENS[1], config.hidden_size)
    ids, weights = random_routing(len(x), config.num_experts, config.num_experts_per_tok, skew)

    functions: dict[str, Callable[..., Tensor]] = {OURS: lambda x, weights, up, down: F.moe(x, up, down, ids, weights)}
    for who, module in {"compile": compiled(stock), "eager": stock}.items():
        if who in peers:
            functions[who] = lambda x, weights, *_, module=module: module(x, ids, weights)
    if "Liger" in peers:
        fused = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction.apply
        functions["Liger"] = lambda x, weights, up, down: fused(x, up, down, ids.int(), weights)
    inputs, grad = [x, weights, stock.gate_up_proj, stock.down_proj], torch.randn_like(x)
    loads = ids.flatten().bincount(minlength=config.num_experts)
    saved = {who: round(saved_mib(function, inputs)) for who, function in functions.items()}
    print(f"{name}: {loads.min()} to {loads.max()} rows for an expert; MiB saved for backward: {saved}")
    runners = {who: with_gradients(function, inputs, grad) for who, function in functions.items()}
    return Race(name, runners, flops=work_of(runners[OURS], "flops"), saved_mib=saved)


def step_race(name: str, sizes: dict[str, Any], peers: tuple[str, ...] = ("compile", "eager")) -> Race:
    stock = patched.language_model({**_SIZES, **sizes})
    stock.set_experts_implementation("grouped_mm")
    batches, ours = [token_ids(_SIZES["vocab_size"], *TOKENS)], copy.deepcopy(stock)
    fastops.patch(ours)  # The routers stay PyTorch's.
    runners = {OURS: patched.training_step(ours, fastops.optim.AdamW, batches)}
    for who in peers:
        model = patched.compiled_without_a_mask(stock) if who == "compile" else stock
        runners[who] = patched.training_step(model, torch.optim.AdamW, batches)
    return Race(name, runners, tolerance=5e-3, whole_step=True, updates=1)


def races() -> Iterator[Race | Deferred]:
    for is_even in (True, False):
        for sizes in PRODUCTS:
            yield from product_races(*sizes, is_even)
    for routing, skew in ROUTINGS.items():
        yield Deferred(f"Qwen3-MoE experts, {routing}", partial(layer_race, skew=skew, peers=("compile", "eager")))
    for name, model in MODELS.items():
        yield Deferred(f"{name} step, 2 layers, 4x4096", partial(step_race, sizes=model))
    # Last, since Liger tunes its kernels on their first call.
    for routing, skew in ROUTINGS.items() if importlib.util.find_spec("liger_kernel") else ():
        yield Deferred(f"Qwen3-MoE experts, {routing}, against Liger", partial(layer_race, skew=skew, peers=("Liger",)))
