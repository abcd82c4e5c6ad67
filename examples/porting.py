"""Ports a hand-written GPT to fastops a step at a time, and shows each step's loss and time. See docs/porting.md."""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as T

import fastops
from fastops import functional as F

GPT2_SIZES = {"vocabulary": 50304, "length": 1024, "depth": 12, "width": 768}
CPU_SIZES = {"vocabulary": 512, "length": 32, "depth": 2, "width": 128}


class Layer(nn.Module):
    def __init__(self, width: int, head_size: int = 64) -> None:
        super().__init__()
        self.head_size = head_size
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).view(*x.shape[:2], 3, -1, self.head_size).transpose(1, 3).unbind(2)
        x = x + self.out(T.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))


class HandWrittenGPT(nn.Module):
    """GPT-2 124M. Its attention and its loss are calls of functions, which patch cannot reach."""

    def __init__(self, vocabulary: int = 50304, length: int = 1024, depth: int = 12, width: int = 768) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(0.02 * torch.randn(vocabulary, width), freeze=False)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.layers = nn.Sequential(*[self.make_layer(width) for _ in range(depth)], nn.LayerNorm(width))

    def make_layer(self, width: int) -> nn.Module:
        return Layer(width)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        hidden = self.layers(self.embedding(tokens) + self.positions)
        return T.cross_entropy(T.linear(hidden, self.embedding.weight).flatten(0, 1), targets.flatten())


class WithFusedLoss(HandWrittenGPT):
    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        hidden = self.layers(self.embedding(tokens) + self.positions)
        return F.linear_cross_entropy(hidden, self.embedding.weight, targets)


class FusedLayer(Layer):
    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).view(*x.shape[:2], -1, self.head_size)
        x = F.linear(F.packed_flash_attention(qkv, causal=True).flatten(2), self.out.weight, self.out.bias, residual=x)
        up, _, down = self.mlp
        return F.mlp(self.mlp_norm(x), up.weight, up.bias, down.weight, down.bias, activation="gelu_tanh", residual=x)


class WithFusedLayers(WithFusedLoss):
    def make_layer(self, width: int) -> nn.Module:
        return FusedLayer(width)


class WithBlocks(HandWrittenGPT):
    def make_layer(self, width: int) -> nn.Module:
        return fastops.nn.TransformerBlock(width, width // 64, causal=True)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        *blocks, norm = self.layers
        x, update = self.embedding(tokens) + self.positions, None
        for block in blocks:
            x, update = block(x, update=update, defer_add=True)
        hidden, _ = F.add_layer_norm(update, x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
        return F.linear_cross_entropy(hidden, self.embedding.weight, targets)


def renamed_for_blocks(state: dict[str, Tensor]) -> dict[str, Tensor]:
    names = {".qkv.": ".attention.qkv.", ".out.": ".attention.out.", ".mlp.0.": ".mlp.up.", ".mlp.2.": ".mlp.down."}
    for old, new in names.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


class Stage(NamedTuple):
    model: type[HandWrittenGPT]
    is_patched: bool = True  # and has our optimizer
    is_captured: bool = False


STAGES = {
    "as written": Stage(HandWrittenGPT, is_patched=False),
    "patch and the optimizer": Stage(HandWrittenGPT),
    "the fused loss": Stage(WithFusedLoss),
    "fused layers": Stage(WithFusedLayers),
    "whole blocks": Stage(WithBlocks),
    "capture": Stage(WithBlocks, is_captured=True),
}


def training_step(stage: Stage, sizes: dict[str, int], tokens: Tensor, targets: Tensor) -> Callable[[], Tensor]:
    """Every stage starts from the same weights."""
    torch.manual_seed(0)
    with tokens.device:
        state, model = HandWrittenGPT(**sizes).state_dict(), stage.model(**sizes)
    model.load_state_dict(renamed_for_blocks(state) if stage.model is WithBlocks else state)
    if stage.is_patched:
        fastops.patch(model)
    optimizer = (fastops.optim if stage.is_patched else torch.optim).AdamW(model.parameters(), lr=3e-4, fused=True)

    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = fastops.capture(step, tokens, targets, state=[model, optimizer]) if stage.is_captured else step
    return partial(run, tokens, targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8, metavar="N", help="sequences in a step; default: 8")
    arguments = parser.parse_args()
    if arguments.batch < 1:
        sys.exit("porting: --batch must be at least 1")
    device, sizes = ("cuda", GPT2_SIZES) if torch.cuda.is_available() else ("cpu", CPU_SIZES)
    if device == "cpu":
        print("No GPU was found, so a small model runs on plain PyTorch implementations, and the times mean little.")
    data = torch.randint(sizes["vocabulary"], (2, arguments.batch, sizes["length"]), device=device)
    for name, stage in STAGES.items():
        step = training_step(stage, sizes, *data)
        loss = [step().item() for _ in range(4)][-1]
        start = time.perf_counter()
        [step() for _ in range(10)][-1].item()  # Reading the loss waits for the GPU.
        print(f"{name:<24} loss after 3 updates {loss:.3f}, {(time.perf_counter() - start) * 100:6.1f} ms a step")


if __name__ == "__main__":
    try:
        main()
    except fastops.BuildError as error:
        sys.exit(f"porting: {error}\nRun `fastops doctor`")
