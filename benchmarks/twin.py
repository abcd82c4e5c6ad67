"""The same model as fastops.models.GPT, in plain PyTorch: the peer in races, and the reference in tests."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from fastops.models import GPT


def _linear(layer: torch.nn.Module, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


class PlainGPT(torch.nn.Module):
    """Starts from a copy of a GPT's weights, and calls none of its modules."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.weights = copy.deepcopy(model)
        self.config = config = model.config
        self.is_llama = config.style == "llama"
        size = config.width // config.heads
        angles = torch.outer(
            torch.arange(config.context_length).double(),
            config.rope_base ** (-torch.arange(0, size, 2).double() / size),
        )
        like = model.head.weight
        self.register_buffer("cos", angles.cos().to(like))
        self.register_buffer("sin", angles.sin().to(like))

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        x = F.embedding(tokens, self.weights.token_embedding.weight)
        if not self.is_llama:
            x = x + self.weights.position_embedding.weight[: tokens.shape[1]]
        for block in self.weights.blocks:
            x = x + self._attend(block.attention, self._norm(block.attention_norm, x))
            x = x + self._mlp(block.mlp, self._norm(block.mlp_norm, x))
        logits = _linear(self.weights.head, self._norm(self.weights.final_norm, x))
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def _norm(self, norm: torch.nn.Module, x: Tensor) -> Tensor:
        if self.is_llama:
            return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
        return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)

    def _mlp(self, mlp: torch.nn.Module, x: Tensor) -> Tensor:
        up = _linear(mlp.up, x)
        return _linear(mlp.down, F.silu(_linear(mlp.gate, x)) * up if self.is_llama else F.gelu(up, approximate="tanh"))

    def _attend(self, attention: torch.nn.Module, x: Tensor) -> Tensor:
        heads, kv_heads = attention.heads, attention.kv_heads
        qkv = _linear(attention.qkv, x).unflatten(-1, (heads + 2 * kv_heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.split([heads, kv_heads, kv_heads], 2))
        if self.is_llama:
            q, k = self._rotate(q), self._rotate(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads != kv_heads)
        return _linear(attention.out, mixed.transpose(1, 2).flatten(2))

    def _rotate(self, x: Tensor) -> Tensor:
        (a, b), cos, sin = x.chunk(2, -1), self.cos[: x.shape[2]], self.sin[: x.shape[2]]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
