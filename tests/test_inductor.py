"""Whole models under the default backend, which on the CPU generates C++ around our ops."""

import pytest
import torch

from fastops.models import GPT, GPTConfig
from tests.patching.comparison import assert_same, falls_back, patched_copy, results_of
from tests.patching.language_models import loss_on, padded_batch, tiny_model, tokens
from tests.patching.test_compile import tiny_resnet

pytestmark = [pytest.mark.slow, pytest.mark.cpu]


def our_gpt():
    ids = tokens("cpu")
    return GPT(GPTConfig(67, 16, layers=1, width=32, heads=2)), lambda model: model(ids, ids)


def patched_llama():
    return patched_copy(tiny_model("llama", num_hidden_layers=1)), loss_on(padded_batch("cpu"))


def patched_resnet():
    images = torch.randn(4, 3, 16, 16, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    return patched_copy(tiny_resnet("cpu")), lambda model: model(images).square().sum()


@pytest.mark.parametrize("make", [our_gpt, patched_llama, patched_resnet])
def test_it_gives_the_eager_gradients(make):
    torch.compiler.reset()
    model, run = make()
    expected = results_of(model, run)
    model.compile(fullgraph=True, backend="inductor")
    with falls_back():
        assert_same(results_of(model, run), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [our_gpt, patched_resnet])
def test_compiled_autograd_takes_an_eager_forward(make):
    def gradients():
        model.zero_grad()
        run(model).backward(), run(model).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    torch.compiler.reset()
    model, run = make()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        compiled = gradients()
    assert_same(compiled, gradients())
