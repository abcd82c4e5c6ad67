"""A decoder-only transformer, in the style of GPT-2 or of Llama."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.models.sampling import sample_next
from fastops.ops.checks import check_choice, complaint, shape_error
from fastops.ops.dtypes import matmul_dtype


@dataclass(frozen=True)
class GPTConfig:
    """The defaults are GPT-2 124M's.

    style="gpt2" has LayerNorm, learned positions, a GELU MLP and biases. style="llama" has RMSNorm, RoPE, a
    SwiGLU MLP and no biases. `mlp_width` defaults to 4 * width, or for Llama to 8/3 * width rounded up to 64.
    """

    vocab_size: int = 50257
    context_length: int = 1024
    layers: int = 12
    width: int = 768
    heads: int = 12
    _: KW_ONLY
    style: str = "gpt2"
    kv_heads: int | None = None
    mlp_width: int | None = None
    tie_embeddings: bool = True
    norm_eps: float = 1e-5
    rope_base: float = 10000.0

    def __post_init__(self) -> None:
        check_choice("models.GPTConfig", "style", self.style, ("gpt2", "llama"))
        for name in ("vocab_size", "context_length", "layers", "width", "heads", "kv_heads", "mlp_width"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ValueError(complaint("models.GPTConfig", name, value, "a positive integer"))
        if self.width % self.heads:
            raise ValueError(
                complaint("models.GPTConfig", "heads", self.heads, f"a divisor of the width, {self.width}")
            )


def _make_norm(config: GPTConfig) -> torch.nn.Module:
    return (nn.RMSNorm if config.style == "llama" else nn.LayerNorm)(config.width, eps=config.norm_eps)


def _add_and_norm(norm: torch.nn.Module, update: Tensor | None, stream: Tensor) -> tuple[Tensor, Tensor]:
    """Adds a branch's result to the residual stream, and normalises that for the next product."""
    dtype = matmul_dtype(stream)
    if update is None:
        return norm(stream, out_dtype=dtype), stream
    return norm(update, residual=stream, out_dtype=dtype)


class Block(torch.nn.Module):
    """Returns its MLP's result unadded, so that the next norm can add it in the same pass."""

    def __init__(self, config: GPTConfig, rotary: nn.RotaryEmbedding | None) -> None:
        super().__init__()
        width, is_llama = config.width, config.style == "llama"
        self.attention_norm = _make_norm(config)
        self.attention = nn.SelfAttention(
            width, config.heads, kv_heads=config.kv_heads, causal=True, bias=not is_llama, rotary=rotary
        )
        self.mlp_norm = _make_norm(config)
        hidden = config.mlp_width or (math.ceil(width * 8 / 3 / 64) * 64 if is_llama else 4 * width)
        self.mlp = nn.GatedMLP(width, hidden) if is_llama else nn.MLP(width, hidden)

    def forward(self, update: Tensor | None, stream: Tensor) -> tuple[Tensor, Tensor]:
        x, stream = _add_and_norm(self.attention_norm, update, stream)
        x, stream = _add_and_norm(self.mlp_norm, self.attention(x), stream)
        return self.mlp(x), stream


class GPT(torch.nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.position_embedding: nn.Embedding | None = None
        rotary = None
        if config.style == "llama":
            rotary = nn.RotaryEmbedding(config.width // config.heads, config.context_length, base=config.rope_base)
        else:
            self.position_embedding = nn.Embedding(config.context_length, config.width)
        self.blocks = torch.nn.ModuleList(Block(config, rotary) for _ in range(config.layers))
        self.final_norm = _make_norm(config)
        self.head = nn.LinearCrossEntropy(config.width, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.token_embedding.weight
        self.positions: Tensor
        self.register_buffer("positions", torch.arange(config.context_length), persistent=False)
        self._initialise()

    def _initialise(self) -> None:
        """GPT-2's scheme: layers that write to the residual stream start smaller, the more there are."""
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                writes_stream = name.endswith(("attention.out.weight", "mlp.down.weight"))
                torch.nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * self.config.layers if writes_stream else 1))
            elif name.endswith("bias"):
                torch.nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits for [batch, length] tokens; or, given each position's next token, the mean loss.

        Targets of -100 are ignored.
        """
        return self.head(self._features(tokens), targets)

    def _features(self, tokens: Tensor) -> Tensor:
        if tokens.dim() != 2 or tokens.shape[1] > self.config.context_length:
            raise shape_error(
                "models.GPT", "tokens", tokens, f"[batch, length], with a length up to {self.config.context_length}"
            )
        update, stream = None, self.token_embedding(tokens)
        if self.position_embedding is not None:
            stream = F.add(stream, self.position_embedding(self.positions[: tokens.shape[1]]))
        for block in self.blocks:
            update, stream = block(update, stream)
        return _add_and_norm(self.final_norm, update, stream)[0]

    @torch.no_grad()
    def generate(
        self,
        tokens: Tensor,
        new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Continues each row of [batch, length] tokens. A temperature of 0 takes the likeliest token."""
        if tokens.dim() != 2 or tokens.shape[1] == 0:
            raise shape_error("models.GPT.generate", "tokens", tokens, "[batch, length], with at least one token")
        for _ in range(new_tokens):
            logits = self.head(self._features(tokens[:, -self.config.context_length :])[:, -1])
            tokens = torch.cat([tokens, sample_next(logits, temperature, top_k, generator).to(tokens.dtype)], dim=1)
        return tokens
