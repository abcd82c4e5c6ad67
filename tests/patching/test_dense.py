"""The MLPs of T5 and its relatives, patched against stock."""

import copy

import pytest
import torch

import fastops
from tests.patching.calls import assert_alike, assert_alike_under_autocast, outcome, randomised
from tests.patching.comparison import falls_back, patched_copy

t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
both = pytest.mark.parametrize("kind", ["relu", "gated-gelu"])


def dense_and_input(kind, rate, device="cpu", dtype=torch.float64):
    config = t5.T5Config(d_model=8, d_ff=16, feed_forward_proj=kind, dropout_rate=rate)
    return randomised(t5.T5LayerFF(config).DenseReluDense, device, dtype), torch.randn(2, 3, 8).to(device, dtype)


@both
def test_without_dropout(device, kind):
    stock, x = dense_and_input(kind, 0.0, device)
    model = copy.deepcopy(stock)
    assert fastops.patch(model).replaced[""] == "mlp"
    assert_alike(model, stock, x)
    assert_alike_under_autocast(stock.float(), x.float())


@both
def test_dropout_is_that_of_the_layers_one_by_one(kind):
    stock, x = dense_and_input(kind, 0.5)
    fused, apart, results = patched_copy(stock), copy.deepcopy(stock), []
    fastops.patch(apart, skip="mlp")
    for model in (fused, apart):
        torch.manual_seed(1)
        with falls_back():
            results.append(outcome(model, x))
    torch.testing.assert_close(*results)


def test_a_wider_last_layer_keeps_its_forward():
    stock, _ = dense_and_input("relu", 0.0, dtype=torch.float16)
    stock.wo.float()
    assert "" not in fastops.patch(stock).replaced
