"""linear_cross_entropy, forward plus backward."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Race, compiled, random, token_ids, with_gradients
from benchmarks.report import OURS
from fastops import functional as F
from fastops.ops.loss.linear_loss_plan import default_workspace

WORKSPACES_MIB = (1024, 192)
# Tokens, width and vocabulary. GPT-2's 50257 is no multiple of 8, which slows the peers: most people pad it.
SHAPES = [(16384, 768, 50304), (8192, 4096, 128256), (16384, 768, 50257)]


def unfused(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(torch.nn.functional.linear(x, weight).float(), target)


def liger_if_installed() -> dict[str, Callable[..., Tensor]]:
    if importlib.util.find_spec("liger_kernel") is None:
        return {}
    module = importlib.import_module("liger_kernel.transformers.fused_linear_cross_entropy")
    loss = module.LigerFusedLinearCrossEntropyLoss()
    return {"Liger": lambda x, weight, target: loss(weight, x, target)}


def races() -> Iterator[Race]:
    for tokens, width, vocabulary in SHAPES:
        inputs = [random(tokens, width), random(vocabulary, width, scale=width**-0.5)]
        target = token_ids(vocabulary, tokens)
        peers = {"compile": compiled(unfused), **liger_if_installed()}
        variants = {"": {OURS: F.linear_cross_entropy, "eager": unfused, **peers}}
        for mib in WORKSPACES_MIB:
            if mib << 20 < default_workspace(*inputs):
                variants[f", {mib} MiB"] = {OURS: partial(F.linear_cross_entropy, workspace_bytes=mib << 20), **peers}
        for suffix, functions in variants.items():
            runners = {who: with_gradients(partial(loss, target=target), inputs) for who, loss in functions.items()}
            name = f"linear + cross-entropy {tokens}x{width}x{vocabulary}{', unpadded' * bool(vocabulary % 8)}{suffix}"
            yield Race(name, runners, flops=6 * tokens * width * vocabulary)
