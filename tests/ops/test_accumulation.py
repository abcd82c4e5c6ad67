"""A weight's gradient is added to its `.grad` in the product's epilogue, wherever nothing can tell the difference."""

import contextlib

import pytest
import torch

from fastops import nn
from fastops.models import GPT, GPTConfig
from tests.patching.comparison import assert_same, ops_called

FUSED = "fastops::linear_backward_accumulate"


def layer_with_gradient(device):
    layer, x = nn.Linear(24, 40).to(device), torch.randn(3, 16, 24, device=device)
    layer(x).square().sum().backward()
    return layer, lambda: layer(x).square().sum()


@pytest.mark.parametrize("precision", ["autocast", torch.float64], ids=str)
@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_micro_batches_add_up(backend, any_block_size, style, precision):
    model = GPT(GPTConfig(32, 16, 1, 32, 2, style=style)).to(
        backend.device, None if precision == "autocast" else precision
    )
    batches, parameters = torch.randint(32, (3, 2, 2, 16), device=backend.device), dict(model.named_parameters())

    def loss(batch):
        with torch.autocast(backend.device, torch.bfloat16, enabled=precision == "autocast"):
            return model(*batch)

    apart = zip(*[torch.autograd.grad(loss(batch), list(parameters.values())) for batch in batches], strict=True)
    expected = dict(zip(parameters, map(sum, apart), strict=True))
    assert FUSED in ops_called(lambda: [loss(batch).backward() for batch in batches])
    assert_same({name: parameter.grad for name, parameter in parameters.items()}, expected, 1e-5)


def test_the_gradient_is_changed_in_place_and_says_so(device):
    layer, loss = layer_with_gradient(device)
    total, once, version = layer.weight.grad, layer.weight.grad.clone(), layer.weight.grad._version
    assert FUSED in ops_called(lambda: (loss() + loss()).backward())
    assert layer.weight.grad is total and total._version > version
    assert_same(total, 3 * once)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_sees_what_it_always_saw(device, register):
    (layer, loss), seen = layer_with_gradient(device), []
    once = layer.weight.grad.clone()
    getattr(layer.weight, register)(lambda x: seen.append(x.clone() if x.grad is None else x.grad - once))
    loss().backward()
    assert len(seen) == 1
    assert_same(seen[0], once)


def test_asking_for_gradients_leaves_the_total_alone(device):
    layer, loss = layer_with_gradient(device)
    once = layer.weight.grad.clone()
    assert_same(torch.autograd.grad(loss(), layer.weight)[0], once)
    loss().backward(inputs=[layer.bias])
    assert torch.equal(layer.weight.grad, once)


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:grad and param do not obey")
@pytest.mark.parametrize("unusual", ["strides", "graph", "stream"])
def test_autograd_adds_what_is_unusual(device, unusual):
    if unusual == "stream" and device == "cpu":
        pytest.skip("streams need a GPU")
    layer, loss = layer_with_gradient(device)
    once = layer.weight.grad.clone()
    if unusual == "strides":
        layer.weight.grad = once.T.contiguous().T
    if unusual == "stream":
        torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()) if unusual == "stream" else contextlib.nullcontext():
        assert FUSED not in ops_called(lambda: loss().backward(create_graph=unusual == "graph"))
        assert_same(layer.weight.grad, 2 * once)
