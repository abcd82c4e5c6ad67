"""What the host spends: on lone small ops, on queueing a large step, and on work that only the host limits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as T

import fastops
from benchmarks.harness import Deferred, Race, check, random, token_ids
from benchmarks.patched import LLAMA_1B, language_model, patched
from benchmarks.report import OURS, Result
from benchmarks.steps import training_step
from benchmarks.timing import time_on_host
from benchmarks.twin import PlainGPT
from fastops import functional as F
from fastops.models import GPT, GPTConfig

SMALL_GPT = GPTConfig(vocab_size=256, context_length=64, layers=12, width=128, heads=4)


def host_result(race: Race, rounds: int, calls: int = 1) -> Result:
    errors = check(race)
    return Result.of(race.name, time_on_host(race.runners, rounds, calls), race.group, errors=errors)


def small_ops() -> dict[str, Callable[[Any], Tensor]]:
    """Each takes a namespace with torch.nn.functional's names."""
    x, y, weight, row = random(64, 128), random(64, 128), random(128, 128, scale=0.1), random(128)
    heads, ids = random(2, 4, 32, 64), torch.randint(128, (64,), device="cuda")
    images, filters = [random(*shape).contiguous(memory_format=torch.channels_last) for shape in IMAGES]
    channels, running = random(16, dtype=torch.float32), torch.ones(2, 16, device="cuda").unbind()
    bare = lambda f: torch if f is T else f  # noqa: E731
    return {
        "relu": lambda f: f.relu(x),
        "gelu": lambda f: f.gelu(x),
        "add": lambda f: bare(f).add(x, y),
        "mul": lambda f: bare(f).mul(x, y),
        "sum": lambda f: bare(f).sum(x, 1),
        "softmax": lambda f: f.softmax(x, -1),
        "dropout": lambda f: f.dropout(x, 1e-9),
        "layer_norm": lambda f: f.layer_norm(x, (128,), row, row),
        "rms_norm": lambda f: f.rms_norm(x, (128,), row),
        "embedding": lambda f: f.embedding(ids, weight),
        "linear": lambda f: f.linear(x, weight, row),
        "matmul": lambda f: bare(f).matmul(x, weight),
        "attention": lambda f: f.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        "cross_entropy": lambda f: f.cross_entropy(x, ids),
        "mse_loss": lambda f: f.mse_loss(x, y),
        "conv2d": lambda f: f.conv2d(images, filters, padding=1),
        "batch_norm": lambda f: f.batch_norm(images, *running, channels, channels, True),
        "max_pool2d": lambda f: f.max_pool2d(images, 2),
        "avg_pool2d": lambda f: f.avg_pool2d(images, 2),
    }


IMAGES = ((2, 16, 8, 8), (16, 16, 3, 3))


def lone_op(name: str, op: Callable[[Any], Tensor], mode: str) -> Result:
    with torch.set_grad_enabled(mode != "no_grad"):
        return host_result(Race(name, {OURS: partial(op, F), "eager": partial(op, T)}, f"lone ops, {mode}"), 15, 100)


def gpt_steps(name: str, config: GPTConfig, batch: int) -> Race:
    model = GPT(config).cuda()
    data = token_ids(config.vocab_size, 2, batch, config.context_length)
    runners = {
        OURS: training_step(model, fastops.optim.AdamW, *data),
        "eager": training_step(PlainGPT(model), torch.optim.AdamW, *data),
    }
    return Race(name, runners, tolerance=2e-3, whole_step=True, updates=3)


def generation(name: str, new_tokens: int = 32) -> Result:
    """Greedy choices among random weights are ties to rounding, so the check is on the first step's logits."""
    stock = language_model(LLAMA_1B).eval()
    models, prompt = {OURS: patched(stock), "eager": stock}, torch.randint(1000, (1, 128), device="cuda")
    with torch.no_grad():
        logits = {who: lambda model=model: model(prompt).logits for who, model in models.items()}
        errors = check(Race(name, logits, tolerance=5e-2))
    options = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False, "use_cache": True}
    runners = {who: partial(model.generate, prompt, pad_token_id=0, **options) for who, model in models.items()}
    return Result.of(name, time_on_host(runners, 5, 1), errors=errors)


def races() -> Iterator[Deferred]:
    for mode in ("no_grad", "recorded"):
        for name, op in small_ops().items():
            yield Deferred(f"lone {name}, {mode}", partial(lone_op, op=op, mode=mode))
    gpt2 = partial(gpt_steps, config=GPTConfig(vocab_size=50304), batch=16)
    yield Deferred("GPT-2 124M, host time of a step", lambda name: host_result(gpt2(name), 31))
    yield Deferred("GPT of 12 layers, width 128, 64 tokens", partial(gpt_steps, config=SMALL_GPT, batch=1))
    yield Deferred("Llama 1B generates 32 tokens, batch 1", generation)
