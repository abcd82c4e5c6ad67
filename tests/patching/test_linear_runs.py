"""Linear layers and activations in a Sequential."""

import copy

import pytest
import torch
from torch import nn

from tests.patching.calls import assert_alike, assert_alike_under_autocast, outcome, randomised
from tests.patching.comparison import patched_copy


def mlp(act, *between):
    return nn.Sequential(nn.Linear(8, 24), act, *between, nn.Linear(24, 6, bias=False))


@pytest.mark.parametrize("act", [nn.ReLU(inplace=True), nn.GELU(), nn.GELU("tanh"), nn.SiLU()], ids=repr)
@pytest.mark.parametrize("shape", [(8,), (0, 8), (3, 5, 8)])
def test_an_mlp_is_one_node(device, act, shape):
    stock, x = randomised(mlp(act), device), torch.randn(shape, dtype=torch.float64, device=device)
    model = patched_copy(stock, strict=True)
    torch.testing.assert_close(outcome(model, x), outcome(stock, x), rtol=0, atol=1e-12)
    assert "Mlp" in model(x).grad_fn.name()


def test_longer_runs(device):
    stock = nn.Sequential(*mlp(nn.GELU()), nn.ReLU(), nn.Linear(6, 8), nn.SiLU(), *mlp(nn.ReLU(), nn.Dropout(0)))
    x = torch.randn(7, 8, dtype=torch.float64, device=device)
    assert_alike(patched_copy(randomised(stock, device)), stock, x)
    assert_alike_under_autocast(stock.float(), x.float())


@pytest.mark.parametrize("index", range(3))
def test_a_hook_is_heeded(index):
    stock, x = randomised(mlp(nn.GELU()), "cpu"), torch.randn(3, 8, dtype=torch.float64)
    model = patched_copy(stock)
    for each in (model, stock):
        each[index].register_forward_hook(lambda module, args, output: output.sin())
    assert_alike(model, stock, x, says=["it has a hook"])


def test_a_wrong_input_raises_what_it_did():
    stock = mlp(nn.ReLU())
    for x in (torch.randn(2, 7), torch.randn(2, 8).double()):
        errors = []
        for model in (patched_copy(stock), copy.deepcopy(stock)):
            with pytest.raises(RuntimeError) as caught:
                model(x)
            errors.append(str(caught.value))
        assert errors[0] == errors[1]
