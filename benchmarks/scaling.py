"""Steps at ten times the tokens, as a larger batch and as longer sequences.

Time follows the mathematics if the rate of arithmetic does not fall, and memory if it is at most ten times as much.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import fastops
from benchmarks import patched, steps
from benchmarks.harness import Deferred, token_ids, work_of
from benchmarks.report import OURS, Result
from benchmarks.timing import Runner, peak_mib, time_by_wall_clock
from fastops.models import GPT, GPTConfig


def gpt_step(batch: int, length: int) -> Runner:
    with torch.device("cuda"):
        model = GPT(GPTConfig(vocab_size=50304, context_length=length))
        return steps.training_step(model, fastops.optim.AdamW, *token_ids(50304, 2, batch, length))


def llama_step(batch: int, length: int) -> Runner:
    model = patched.language_model(patched.LLAMA_1B | {"max_position_embeddings": length})
    fastops.patch(model, strict=True)
    tokens = token_ids(patched.LLAMA_1B["vocab_size"], batch, length)
    return patched.training_step(model, fastops.optim.AdamW, [tokens])


def measure(make: Callable[[int, int], Runner], batch: int, length: int, repeats: int, name: str) -> Result:
    step = make(batch, length)
    flops, memory = work_of(step, "flops"), peak_mib(step)
    times = time_by_wall_clock({OURS: step}, rounds=1, steps=repeats)
    return Result.of(name, times, flops=flops, peak_mib={OURS: round(memory, 1)})


def races() -> Iterator[Deferred]:
    # The last number is the GiB of GPU memory that the large steps need.
    for model, make, batch, length, gib in (
        ("GPT-2 124M", gpt_step, 16, 1024, 70),
        ("Llama 1B", llama_step, 4, 2048, 110),
    ):
        if torch.cuda.mem_get_info()[1] >= gib << 30:
            for sizes in ((batch, length, 10), (10 * batch, length, 1), (batch, 10 * length, 1)):
                yield Deferred(f"{model}, {sizes[0]}x{sizes[1]} tokens", partial(measure, make, *sizes))
