"""Draws the next token."""

import torch
from torch import Tensor

from fastops import functional as F
from fastops.ops.core.checks import complaint


def sample_next(logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator | None) -> Tensor:
    """From [batch, vocabulary] logits to [batch, 1] tokens."""
    if not temperature >= 0:
        raise ValueError(complaint("models.GPT.generate", "temperature", temperature, "0 or more"))
    if top_k is not None and top_k < 1:
        raise ValueError(complaint("models.GPT.generate", "top_k", top_k, "None or a positive integer"))
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    candidates = None
    if top_k is not None:
        logits, candidates = logits.topk(min(top_k, logits.shape[-1]))
    choice = torch.multinomial(F.softmax(logits.float() / temperature, -1), 1, generator=generator)
    return choice if candidates is None else candidates.gather(-1, choice)
