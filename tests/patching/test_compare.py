"""fastops.compare finds what is wrong or slow, and leaves everything as it was."""

import copy
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

import fastops
from fastops.patching import catalog
from tests.patching.comparison import ops_called, patched_names
from tests.patching.language_models import loss_on, padded_batch, tiny_model


def network(device):
    layers = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.PReLU(), nn.Flatten(), nn.Linear(16, 1)
    return nn.Sequential(*layers).to(device)


def noisy_step(model):
    x = torch.randn(8, 2, 2, 2, device=model[0].weight.device) + random.random() + np.random.rand()
    return model(x).square().mean()


def draws(device):
    return torch.rand(1).item(), torch.rand(1, device=device).item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(1), random.seed(1), np.random.seed(1)


def test_it_measures_with_dropout_off_and_prints(device):
    result = fastops.compare(network(device), noisy_step)
    assert result.loss_difference < 5e-3 and result.gradient_difference < 5e-3 and 0 < result.gradient_noise < 5e-3
    assert 0 < result.share_ours < 1 and any("prelu" in row.name for row in result.left_on_pytorch)
    assert result.speedup == result.stock.milliseconds / result.patched.milliseconds
    assert (result.patched.peak_mib is None) == (device == "cpu")
    text = str(result)
    assert all(word in text for word in ("loss", "time, ms", "Gradients differ", "heaviest work", "skipped"))
    assert ("peak memory" in text) == (device == "cuda")


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("ending", ["returns", "trains", "raises"])
def test_it_leaves_everything_as_it_was(is_patched, ending, device):
    model, calls = network(device), []
    if is_patched:
        fastops.patch(model, skip=["linear"])
    noisy_step(model).backward()
    model[-1].bias.grad = None
    before, names = copy.deepcopy(model.state_dict()), patched_names(model)
    gradients = [(p.grad, p.grad is not None and p.grad.clone()) for p in model.parameters()]
    seed()
    expected = draws(device)

    def step(model):
        calls.append(loss := noisy_step(model))
        if ending == "trains":
            loss.backward()
            model[0].weight.data.add_(1)
        if ending == "raises" and len(calls) == 3:
            raise KeyboardInterrupt
        return loss

    seed()
    with pytest.raises(KeyboardInterrupt) if ending == "raises" else torch.enable_grad():
        fastops.compare(model, step)
    assert draws(device) == expected and patched_names(model) == names and model[3].p == 0.5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for parameter, (gradient, value) in zip(model.parameters(), gradients, strict=True):
        assert parameter.grad is gradient and (gradient is None or torch.equal(gradient, value))


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_language_model_keeps_its_attention(is_patched, device):
    model, step = tiny_model("llama", device, attention_dropout=0.5), loss_on(padded_batch(device))
    if is_patched:
        fastops.patch(model)
    step(model)  # The first call also runs checks that later ones skip.
    config, before = model.config, ops_called(lambda: step(model))
    result = fastops.compare(model, step)
    assert 0 < result.gradient_difference < 1e-4 and result.agrees and result.fallbacks == []
    assert model.config is config and ops_called(lambda: step(model)) >= {op for op in before if "::" in op}
    assert config._attn_implementation == ("fastops" if is_patched else "eager")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.weight


def test_it_finds_a_wrong_gradient_a_slow_family_and_a_fallback(monkeypatch):
    def wrong_and_slow(self, x):
        time.sleep(0.05)
        return x * (2 * self.weight - self.weight.detach())

    monkeypatch.setattr(catalog, "_registered", {})
    fastops.patching.register(Gain)(wrong_and_slow)
    model = nn.Sequential(nn.ReLU(), Gain())
    result = fastops.compare(model, lambda model: model(torch.arange(4)).sum())
    assert result.loss_difference == 0 and result.worst_gradient == ("1.weight", 1.0) and result.speedup < 1
    assert not result.agrees and "MORE THAN EXPECTED" in str(result)
    assert "custom" in result.better_skipped and 'skip=["custom"]' in str(result)
    assert len(result.fallbacks) == 1 and "ReLU runs its stock forward" in str(result)
    assert fastops.compare(model, lambda model: model(torch.ones(4)).sum(), skip="custom").gradient_difference == 0


def test_a_step_without_gradients():
    result = fastops.compare(network("cpu"), torch.no_grad()(noisy_step))
    assert result.gradient_difference is None and "no gradients" in str(result)


@pytest.mark.parametrize(
    ("model", "step", "message"),
    [
        ("gpt2", noisy_step, "model is of type str"),
        (nn.ReLU(), torch.ones(1), "step is of type Tensor"),
        (nn.ReLU(), lambda model: model(torch.ones(2)), r"what step returns is of shape \(2,\)"),
        (nn.ReLU(), lambda model: {"loss": 1}, "what step returns is of type dict"),
    ],
)
def test_bad_arguments(model, step, message):
    with pytest.raises(TypeError, match=f"fastops.compare: {message}"):
        fastops.compare(model, step)
