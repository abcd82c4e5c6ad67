"""Steps and ops at ten times the tokens, as a larger batch and as longer sequences.

Time follows the mathematics if the rate of arithmetic does not fall, and memory if it is at most ten times as much.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import fastops
from benchmarks import cnn, moe, patched, steps
from benchmarks.harness import Deferred, random, token_ids, with_gradients, work_of
from benchmarks.report import OURS, Result
from benchmarks.timing import Runner, peak_mib, time_by_wall_clock
from fastops import functional as F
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


def both_passes(function: Callable[..., Tensor], *inputs: Tensor) -> Runner:
    return with_gradients(function, inputs, torch.randn_like(function(*inputs)))


def weight(*shape: int) -> Tensor:
    return random(*shape, scale=0.02)


def experts(batch: int, length: int) -> Runner:
    ids, shares = moe.random_routing(batch * length, 128, 8, skew=1)
    inputs = random(batch * length, 2048), weight(128, 1536, 2048), weight(128, 2048, 768), shares
    return both_passes(lambda x, up, down, shares: F.moe(x, up, down, ids, shares), *inputs)


def float8_mlp(batch: int, length: int) -> Runner:
    layers = weight(8192, 2048), weight(8192, 2048), weight(2048, 8192)
    return both_passes(partial(F.gated_mlp, float8=True), random(batch, length, 2048), *layers)


def log_probs(batch: int, length: int) -> Runner:
    function = partial(F.linear_log_probs, target=token_ids(128256, batch, length))
    return both_passes(function, random(batch, length, 2048), weight(128256, 2048))


def divergence(batch: int, length: int) -> Runner:
    student, teacher = [(random(batch, length, 2048), weight(128256, 2048)) for _ in range(2)]
    return both_passes(lambda *head: F.linear_divergence(*head, *[x.detach() for x in teacher]), *student)


def group_norm(batch: int, side: int) -> Runner:
    return both_passes(lambda x: F.group_norm(x, 32, activation="silu"), cnn.images(batch, 256, side, side))


def transposed_conv(batch: int, side: int) -> Runner:
    function = partial(F.conv_transpose2d, stride=2, padding=1)
    return both_passes(function, cnn.images(batch, 256, side, side), cnn.images(256, 128, 4, 4))


def conv3d(batch: int, side: int) -> Runner:
    x, filters = random(batch, 16, side, side, 128), weight(128, 3, 3, 3, 128)
    return both_passes(partial(F.conv3d, padding=1), x.movedim(-1, 1), filters.movedim(-1, 1))


# The batch, and the length or an image's side.
OPS = {
    "moe": (experts, 4, 2048),
    "gated_mlp in FP8": (float8_mlp, 4, 2048),
    "linear_log_probs": (log_probs, 2, 2048),
    "linear_divergence": (divergence, 2, 2048),
    "group_norm": (group_norm, 64, 64),
    "conv_transpose2d": (transposed_conv, 128, 32),
    "conv3d": (conv3d, 4, 64),
}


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
    for op, (make, batch, size) in OPS.items():
        for count in (batch, 10 * batch):
            yield Deferred(f"{op}, a batch of {count}", partial(measure, make, count, size, 3))
