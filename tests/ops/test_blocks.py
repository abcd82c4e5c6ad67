"""The nodes that stand for several layers, when a hook gives their saved tensors back with other strides."""

import contextlib

import pytest
import torch

from fastops import models, nn
from tests.ops.comparison import every_other, off_by_one, reversed_strides, saved_in
from tests.ops.halves import first_half, second_half
from tests.patching.comparison import assert_same, results_of


def resnet(device):
    stage = models.ResNet([2, 1, 1, 1], bottleneck=False, width=16).layer1.to(device)
    images = torch.randn(2, 16, 4, 4, device=device).contiguous(memory_format=torch.channels_last)
    return stage, lambda stage: nn.MaxPool2d(2)(stage(images)).square().sum()


def gpt(device, style):
    tokens = torch.randint(16, (2, 8), device=device)
    return models.GPT(models.GPTConfig(16, 8, 1, 16, 2, style=style)).to(device), lambda model: model(tokens, tokens)


def llama_halves(device):
    def run(layers):
        weights = [(layer.weight,) for layer in layers[1:]]
        projected, stream = first_half(x, layers[0].weight, weights)
        return second_half(stream, layers[0].weight, weights).square().sum() + projected.square().sum()

    x = torch.randn(2, 4, 16, device=device)
    return torch.nn.ModuleList([nn.RMSNorm(16), *[nn.Linear(16, 16, bias=False) for _ in range(3)]]).to(device), run


BLOCKS = {
    "resnet": resnet,
    "gpt2": lambda d: gpt(d, "gpt2"),
    "llama": lambda d: gpt(d, "llama"),
    "halves": llama_halves,
}
HOOKS = {
    "contiguous": lambda: saved_in(torch.Tensor.contiguous),
    "reversed": lambda: saved_in(reversed_strides),
    "stepped": lambda: saved_in(every_other),
    "unaligned": lambda: saved_in(off_by_one),
    "save_on_cpu": lambda: torch.autograd.graph.save_on_cpu(pin_memory=True),
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("hook", HOOKS)
def test_saved_tensors_may_come_back_with_other_strides(backend, any_block_size, block, hook):
    model, run = BLOCKS[block](backend.device)
    results = []
    for context in (HOOKS[hook](), contextlib.nullcontext()):
        with context:
            results.append(torch.cat([x.flatten() for name, x in results_of(model, run).items() if name != "loss"]))
    assert_same(*results, relative_error=2e-3)  # Convolutions take TF32 by default.
