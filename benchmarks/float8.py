"""FP8: products against `torch._scaled_mm`, and Llama's steps against our bfloat16 and against torchao's FP8."""

import copy
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fastops
from benchmarks.harness import Deferred, Race, random, token_ids
from benchmarks.patched import LLAMA_1B, compiled_without_a_mask, language_model, training_step
from benchmarks.report import OURS
from benchmarks.timing import Runner
from fastops.ops.layers.float8 import INTERVAL, quantize
from fastops.ops.matrix.float8_kernels import float8_linear

PRODUCTS = [(8192, 8192, 8192), (8192, 16384, 2048), (8192, 2048, 8192), (16384, 3072, 768)]
LLAMA_8B_LAYERS = LLAMA_1B | dict(vocab_size=32000, hidden_size=4096, intermediate_size=14336, num_hidden_layers=4)
MODELS = {"Llama 1B, 4x2048": (LLAMA_1B, (4, 2048)), "4 layers of Llama 8B, 2x4096": (LLAMA_8B_LAYERS, (2, 4096))}
# At 1e-4 the wide model's first update doubles its loss, and by how much is chance.
LEARNING_RATE = 1e-5


def product_race(name: str, m: int, n: int, k: int, promotes: bool) -> Race:
    x, weight = [quantize(random(rows, k).detach(), False, None, True, False)[0] for rows in (m, n)]
    operands = (x.values, weight.values.t(), x.scales[0], weight.scales[0])
    runners = {
        OURS: partial(float8_linear, *x, *weight, None, None, torch.bfloat16, INTERVAL * promotes, None, None),
        "_scaled_mm": partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16, use_fast_accum=not promotes),
    }
    return Race(name, runners, "promoted sums" if promotes else "fast sums", flops=2 * m * n * k, tolerance=5e-3)


def with_torchao(model: Any) -> Any:
    """Its default recipe, which is tensorwise, on every linear layer but the head."""
    from torchao.float8 import convert_to_float8_training

    model = convert_to_float8_training(copy.deepcopy(model), module_filter_fn=lambda _, name: name != "lm_head")
    return compiled_without_a_mask(model)


def step_race(name: str, sizes: dict[str, Any], shape: tuple[int, int]) -> Race:
    model, batches = language_model(sizes), [token_ids(sizes["vocab_size"], *shape)]

    def ours(float8: bool | str) -> Runner:
        patched = copy.deepcopy(model)
        fastops.patch(patched, strict=True, float8=float8)
        return training_step(patched, fastops.optim.AdamW, batches, LEARNING_RATE)

    runners = {OURS: ours(True), "bfloat16": ours(False), "rowwise": ours("rowwise")}
    if importlib.util.find_spec("torchao"):
        runners["torchao"] = training_step(with_torchao(model), torch.optim.AdamW, batches, LEARNING_RATE)
    return Race(name, runners, "steps", whole_step=True, updates=1)


def races() -> Iterator[Deferred]:
    for promotes in (False, True):
        for m, n, k in PRODUCTS:
            name = f"product {m}x{n}x{k}, {'promoted' if promotes else 'fast'} sums"
            yield Deferred(name, partial(product_race, m=m, n=n, k=k, promotes=promotes))
    for name, (sizes, shape) in MODELS.items():
        yield Deferred(name, partial(step_race, sizes=sizes, shape=shape))
