"""The MLPs of T5, and the ends of BERT's sublayers, patched against stock."""

import copy

import pytest
import torch

import fastops
from tests.patching.calls import assert_alike, assert_alike_under_autocast, outcome, randomised
from tests.patching.comparison import falls_back, patched_copy

t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
bert = pytest.importorskip("transformers.models.bert.modeling_bert")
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


def output_and_inputs(rate, device="cpu", dtype=torch.float64):
    config = bert.BertConfig(hidden_size=8, num_attention_heads=1, intermediate_size=16, hidden_dropout_prob=rate)
    inputs = [torch.randn(2, 3, width).to(device, dtype) for width in (16, 8)]
    return randomised(bert.BertOutput(config), device, dtype), inputs


def test_the_end_of_a_sublayer(backend):
    stock, (x, residual) = output_and_inputs(0.0, backend.device)
    model = copy.deepcopy(stock)
    assert fastops.patch(model).replaced[""] == "block"
    assert_alike(model, stock, x, residual)
    assert_alike(model, stock, x, residual[:1], says=["another shape"])
    assert_alike_under_autocast(stock.float(), x.float(), residual.float())


@pytest.mark.parametrize("has_adapter", [False, True])
def test_its_dropout_and_derivatives_are_those_of_the_layers_one_by_one(has_adapter):
    stock, inputs = output_and_inputs(0.5)
    if has_adapter:
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["dense"], init_lora_weights=False), stock)
    fused, apart = patched_copy(stock), copy.deepcopy(stock)
    fastops.patch(apart, skip="block")

    def derivatives(model, trained):
        tensors = [*inputs, *model.parameters()]
        wanted = [x for place, x in enumerate(tensors) if x.requires_grad_(trained in (place, None)).requires_grad]
        torch.manual_seed(1)
        with falls_back():
            first = torch.autograd.grad(model(*inputs).sin().sum(), wanted, create_graph=True)
        return first, torch.autograd.grad(sum(x.square().sum() for x in first), wanted)

    for trained in (None, *range(2 + len(list(stock.parameters())))):
        torch.testing.assert_close(derivatives(fused, trained), derivatives(apart, trained), msg=str(trained))
