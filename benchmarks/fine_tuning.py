"""LoRA, families that share only their forms with Llama, and the head that TRL's trainers score tokens with."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Deferred, Race, random, token_ids, with_gradients
from benchmarks.patched import LLAMA_1B, compiled_without_a_mask, language_race, liger_if_installed
from benchmarks.report import OURS
from fastops import functional as F

OLMO2 = LLAMA_1B | {
    "model_type": "olmo2",
    "vocab_size": 100352,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
QWEN3 = LLAMA_1B | {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 14,
    "num_attention_heads": 16,
    "head_dim": 128,
}


def trl_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """As its trainers call it."""
    from trl.trainer import utils

    options = (1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs", "entropy"), None, None, None)
    return utils._ChunkedLogProbFunction.apply(x, weight, None, target, *options)[0]


def log_prob_race(name: str, tokens: int, width: int, vocabulary: int, is_frozen: bool) -> Race:
    x, weight = random(tokens, width), random(vocabulary, width, scale=width**-0.5).requires_grad_(not is_frozen)
    target, grad = token_ids(vocabulary, tokens), torch.randn(tokens, device="cuda")
    inputs = [x] if is_frozen else [x, weight]
    runners = {
        who: with_gradients(lambda *_, head=head: head(x, weight, target), inputs, grad)
        for who, head in {OURS: F.linear_log_probs, "TRL": trl_log_probs}.items()
    }
    return Race(name, runners, flops=2 * (1 + len(inputs)) * tokens * width * vocabulary)


def races() -> Iterator[Deferred]:
    for is_frozen in (False, True) if importlib.util.find_spec("trl") else ():
        race = partial(log_prob_race, tokens=8192, width=2048, vocabulary=128256, is_frozen=is_frozen)
        yield Deferred(f"log-probabilities 8192x2048x128256{', frozen head' * is_frozen}", race)
    step, compiled = partial(language_race, shapes=[(4, 2048)]), {"compile": compiled_without_a_mask}
    peers = liger_if_installed() | compiled
    yield Deferred("Llama 1B with LoRA, 4x2048", partial(step, sizes=LLAMA_1B, peers=peers, lora_rank=16))
    yield Deferred("OLMo 2, 6 layers, 4x2048", partial(step, sizes=OLMO2, peers=compiled))
    yield Deferred("Qwen3, 14 layers, 4x2048", partial(step, sizes=QWEN3, peers=compiled))
