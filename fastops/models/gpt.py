"""A decoder-only transformer, in the style of GPT-2 or of Llama."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn, toolchain
from fastops.models.sampling import sample_next
from fastops.nn import float8 as float8_layers
from fastops.nn.fusable import may_fuse
from fastops.nn.tied import Tie
from fastops.nn.transformer import NORMS, add_and_norm
from fastops.ops.core.checks import check_choice, complaint, shape_error
from fastops.ops.core.gradients import adds_own_gradients
from fastops.ops.core.recipes import checked_recipe


@dataclass(frozen=True)
class GPTConfig:
    """The defaults are GPT-2 124M's. The styles are `nn.TransformerBlock`'s: "gpt2" learns its positions, and "llama"
    has RoPE. With `experts`, each MLP is an `nn.MoE`, and in training the loss has their mean balancing loss added.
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
    dropout: float = 0.0
    experts: int | None = None
    top_k: int = 2
    balancing_weight: float = 0.01

    def __post_init__(self) -> None:
        check_choice("models.GPTConfig", "style", self.style, tuple(NORMS))
        for name in ("vocab_size", "context_length", "layers", "width", "heads", "kv_heads", "mlp_width", "experts"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ValueError(complaint("models.GPTConfig", name, value, "a positive integer"))
        if not 0 <= self.dropout <= 1:
            raise ValueError(complaint("models.GPTConfig", "dropout", self.dropout, "0 to 1"))
        if self.width % self.heads:
            raise ValueError(
                complaint("models.GPTConfig", "heads", self.heads, f"a divisor of the width, {self.width}")
            )


class GPT(torch.nn.Module):
    """`float8` is that of `fastops.patch`. It is no part of the configuration, since the weights are the same."""

    def __init__(self, config: GPTConfig, *, float8: bool | str = False) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.position_embedding: nn.Embedding | None = None
        rotary = None
        if config.style == "llama":
            rotary = nn.RotaryEmbedding(config.width // config.heads, config.context_length, base=config.rope_base)
        else:
            self.position_embedding = nn.Embedding(config.context_length, config.width)
        self.dropout = nn.Dropout(config.dropout)
        shared = {name: getattr(config, name) for name in ("style", "kv_heads", "mlp_width", "norm_eps", "dropout")}
        shared |= {"experts": config.experts, "top_k": config.top_k}
        shared["balancing_weight"] = config.balancing_weight / config.layers
        self.blocks = torch.nn.ModuleList(
            nn.TransformerBlock(config.width, config.heads, causal=True, rotary=rotary, **shared)
            for _ in range(config.layers)
        )
        self.final_norm = NORMS[config.style](config.width, eps=config.norm_eps)
        self.head = nn.LinearCrossEntropy(config.width, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.token_embedding.weight
        self.positions: Tensor
        self.register_buffer("positions", torch.arange(config.context_length), persistent=False)
        self._initialise()
        if recipe := checked_recipe("models.GPT", float8):
            float8_layers.set_recipe(self, recipe, float8_layers.plan("models.GPT", self, lambda _: True))
        toolchain.expect("embedding", "norm", "gemm", "attention", "linear_loss", "loss", "copy")
        toolchain.expect(*(["rope"] if rotary else ["elementwise", "reduce"]), *(["dropout"] if config.dropout else []))
        toolchain.expect(*(["moe", "softmax", "elementwise", "reduce"] if config.experts else []))

    def _initialise(self) -> None:
        """GPT-2's scheme: layers that write to the residual stream start smaller, the more there are."""
        for name, parameter in self.named_parameters():
            if parameter.dim() >= 2:
                writes_stream = name.endswith(("attention.out.weight", "mlp.down.weight", "mlp.down"))
                torch.nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * self.config.layers if writes_stream else 1))
            elif name.endswith("bias"):
                torch.nn.init.zeros_(parameter)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, *, cache: Sequence[nn.KVCache] | None = None
    ) -> Tensor:
        """The logits for [batch, length] tokens; or, given each position's next token, the mean loss.

        Targets of -100 are ignored. With a `cache` from `new_cache`, the tokens continue those of earlier calls.
        """
        self._check(tokens, cache)
        if targets is None or not self.training or not self.config.experts:
            return self._predict(tokens, targets, cache, None)
        balancing_losses: list[Tensor] = []
        loss = self._predict(tokens, targets, cache, balancing_losses)
        return functools.reduce(F.add, balancing_losses, loss)

    def _predict(
        self, tokens: Tensor, targets: Tensor | None, cache: Sequence[nn.KVCache] | None, losses: list[Tensor] | None
    ) -> Tensor:
        if targets is not None and adds_own_gradients() and may_fuse(self, [(self.head, nn.LinearCrossEntropy)]):
            with Tie(self.head.weight) as tie:
                features = self._features(self.token_embedding(tokens), cache, losses)
            return F.linear_cross_entropy(features, tie.weight, targets, linear_bias=self.head.bias)
        features = self._features(self.token_embedding(tokens), cache, losses)
        if isinstance(self.head, nn.LinearCrossEntropy):
            return self.head(features, targets)
        logits = self.head(features)  # An adapter knows nothing of targets.
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def new_cache(self, capacity: int | None = None) -> list[nn.KVCache]:
        """Room for `capacity` tokens in each row, and by default for the whole context."""
        limit = self.config.context_length
        if capacity is not None and capacity > limit:
            raise ValueError(complaint("models.GPT.new_cache", "capacity", capacity, f"at most {limit}"))
        return [nn.KVCache(limit if capacity is None else capacity) for _ in self.blocks]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GPT":
        before = self.positions
        super()._apply(fn, recurse)
        if self.positions is not before:  # No state_dict has them, and .to_empty() would lose them.
            self.positions = torch.arange(len(before), device=self.positions.device)
        return self

    def _check(self, tokens: Tensor, cache: Sequence[nn.KVCache] | None) -> None:
        if tokens.dim() != 2 or tokens.shape[1] > self.config.context_length:
            raise shape_error(
                "models.GPT", "tokens", tokens, f"[batch, length], with a length up to {self.config.context_length}"
            )
        if cache is not None and len(cache) != len(self.blocks):
            raise ValueError(complaint("models.GPT", "the length of cache", len(cache), f"{len(self.blocks)} layers"))

    def _features(
        self, embedded: Tensor, cache: Sequence[nn.KVCache] | None, losses: list[Tensor] | None = None
    ) -> Tensor:
        """The blocks' balancing losses are appended to `losses`."""
        asks = {} if losses is None else {"return_balancing_loss": True}
        update, stream, length = None, embedded, embedded.shape[1]
        positions = None if cache is None else cache[0].next_positions(length)
        if self.position_embedding is not None:
            places = self.positions[:length] if positions is None else positions
            stream = F.add(stream, self.position_embedding(places))
        stream = self.dropout(stream)
        for layer, block in enumerate(self.blocks):
            memory = None if cache is None else cache[layer]
            stream, update, *loss = block(
                stream, update=update, defer_add=True, positions=positions, cache=memory, **asks
            )
            if losses is not None:
                losses += loss
        return add_and_norm(self.final_norm, update, stream)[0]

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
        context = self.config.context_length
        cache, cached = self.new_cache(min(tokens.shape[1] + max(new_tokens, 0), context)), 0
        for _ in range(new_tokens):
            if tokens.shape[1] <= context:
                features, cached = self._features(self.token_embedding(tokens[:, cached:]), cache), tokens.shape[1]
            else:  # Each step then moves every token to another position, so no key can be reused.
                features = self._features(self.token_embedding(tokens[:, -context:]), None)
            choice = sample_next(self.head(features[:, -1]), temperature, top_k, generator)
            tokens = torch.cat([tokens, choice.to(tokens.dtype)], dim=1)
        return tokens
