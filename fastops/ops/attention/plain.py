"""The mathematics of attention, with the scores written out. Tensors are [batch, length, heads, size]."""

import math

import torch
from torch import Tensor

from fastops.ops.attention.options import Options
from fastops.ops.core.dtypes import widen
from fastops.ops.core.plain import check_values
from fastops.ops.core.random import philox


def _places(length: int, starts: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its sequence, its place in that, and how many follow from it on."""
    rows = torch.arange(length, device=device)
    if starts is None:
        return torch.zeros_like(rows), rows, length - rows
    bounds = torch.cat([starts.long(), rows.new_tensor([length])])
    message = f"fastops: a boundary is out of range: cu_seqlens must rise from 0 to at most {length}"
    check_values((bounds[0] != 0) | (bounds.diff() < 0), message)
    sequence = torch.searchsorted(bounds, rows, right=True) - 1
    return sequence, rows - bounds[sequence], bounds[sequence + 1] - rows


def _within_lengths(keys: int, lengths: Tensor) -> Tensor:
    message = f"fastops: a length is out of range: key_lengths must be between 0 and {keys}"
    check_values((lengths < 0) | (lengths > keys), message)
    return torch.arange(keys, device=lengths.device) < lengths[:, None]


def _visible(queries: int, keys: int, o: Options, device: torch.device) -> Tensor:
    """Broadcasts to [batch, heads, queries, keys]."""
    query_sequence, query_place, queries_left = (x[:, None] for x in _places(queries, o.query_starts, device))
    key_sequence, key_place, keys_left = _places(keys, o.key_starts, device)
    seen = query_sequence == key_sequence
    if o.key_starts is not None:
        seen = seen & (key_sequence < len(o.key_starts) - 1)
    if o.key_lengths is not None:
        seen = seen & _within_lengths(keys, o.key_lengths)[:, None, None]
        keys_left = o.key_lengths[:, None, None, None] - key_place
    if o.key_mask is not None:
        seen = seen & o.key_mask[:, None, None]
    ahead = key_place - query_place if o.from_top else queries_left - keys_left
    if o.before >= 0:
        seen = seen & (ahead >= -o.before)
    if o.after >= 0:
        seen = seen & (ahead <= o.after)
    return seen & o.bias if o.bias is not None and o.bias.dtype == torch.bool else seen


def _survivors(shape: torch.Size, seed: Tensor, o: Options) -> Tensor:
    """The probabilities that csrc/attention/dropout.cuh keeps."""
    (batch, heads, queries, keys), device = shape, seed.device
    sequence, query, _ = (x[:, None] for x in _places(queries, o.query_starts, device))
    key = _places(keys, o.key_starts, device)[1]
    stream = (torch.arange(batch, device=device)[:, None, None, None] + sequence) << 32
    stream = stream | torch.arange(heads, device=device)[:, None, None]
    words = philox(seed.view(1), (query & ~8) << 32 | key & ~9, stream)
    word = words.gather(-1, ((query & 8) >> 2 | (key & 8) >> 3).expand(shape)[..., None])[..., 0]
    return (word >> 16 * (key & 1)) & 0xFFFF >= math.floor(o.dropout * 65536 + 0.5)


class Attention:
    """Works on [batch, heads, length, size], with keys and values repeated for each head of their group."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, o: Options, sinks: Tensor | None = None) -> None:
        self.kv_heads, self.scale = k.shape[2], o.scale
        if o.key_lengths is not None:  # What lies past a length may be NaN.
            k, v = (x.where(_within_lengths(k.shape[1], o.key_lengths)[..., None, None], 0) for x in (k, v))
        self.q = widen(q).transpose(1, 2)
        self.k, self.v = (widen(x).transpose(1, 2).repeat_interleave(q.shape[2] // self.kv_heads, 1) for x in (k, v))

        logits = self.q @ self.k.mT * o.scale
        self.cap_derivative: Tensor | float = 1.0
        if o.softcap:
            ratio = torch.tanh(logits / o.softcap)
            logits, self.cap_derivative = o.softcap * ratio, 1 - ratio**2
        if o.bias is not None and o.bias.is_floating_point():
            logits = logits + o.bias
        logits = logits.masked_fill(~_visible(q.shape[1], k.shape[1], o, q.device), -math.inf)
        if sinks is not None:
            logits = torch.cat([logits, sinks.to(logits.dtype)[:, None, None].expand(*logits.shape[:-1], 1)], -1)
        # A row that sees no key would be NaN, and so would its derivatives, even where a mask comes after.
        is_blind = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(is_blind, 0)
        self.lse = logits.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf)
        self.probabilities = logits.softmax(-1).masked_fill(is_blind, 0)[..., : k.shape[1]]

        self.survival: Tensor | float = 1.0
        if o.seed is not None:
            self.survival = _survivors(self.probabilities.shape, o.seed, o).to(logits) * (
                1 / (1 - o.dropout) if o.dropout < 1 else 0
            )

    def out(self) -> Tensor:
        return (self.probabilities * self.survival @ self.v).transpose(1, 2)

    def gradients(self, grad: Tensor, grad_lse: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Those of q, k and v, and of a bias that is not broadcast."""
        grad = widen(grad).transpose(1, 2)
        grad_probabilities = grad @ self.v.mT * self.survival
        delta = (self.probabilities * grad_probabilities).sum(-1)
        if grad_lse is not None:
            delta = delta - grad_lse.masked_fill(self.lse == -math.inf, 0)
        grad_logits = self.probabilities * (grad_probabilities - delta[..., None])
        grad_dots = grad_logits * self.cap_derivative * self.scale
        grad_k, grad_v = (
            x.view(x.shape[0], self.kv_heads, x.shape[1] // self.kv_heads, *x.shape[2:]).sum(2).transpose(1, 2)
            for x in (grad_dots.mT @ self.q, (self.probabilities * self.survival).mT @ grad)
        )
        return (grad_dots @ self.k).transpose(1, 2), grad_k, grad_v, grad_logits
