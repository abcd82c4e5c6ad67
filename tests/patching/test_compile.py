"""Whole models under torch.compile and torch.export."""

import warnings

import pytest
import torch

import fastops
from fastops.models import GPT, GPTConfig
from tests.patching.comparison import assert_same, assert_trains_alike, patched_copy, results_of
from tests.patching.language_models import loss_on, packed_batch, padded_batch, plain_batch, tiny_model, tokens

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def stays_fused():
    with warnings.catch_warnings():
        warnings.simplefilter("error", fastops.FallbackWarning)
        yield


def compile_whole(model, device, **options):
    """In place. On the CPU, code generation is slow, and is left to test_inductor.py."""
    torch._dynamo.reset()
    model.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)
    return model


def one_layer(family, device):
    return tiny_model(family, device, num_hidden_layers=1)


def tiny_resnet(device):
    resnet = pytest.importorskip("torchvision").models.resnet
    model = resnet.ResNet(resnet.BasicBlock, [2, 1, 1, 1], num_classes=4)
    model.layer3, model.layer4, model.fc = torch.nn.Identity(), torch.nn.Identity(), torch.nn.Linear(128, 4)
    return model.to(device, torch.float64)


def test_our_gpt_compiles(device):
    model, ids = GPT(GPTConfig(67, 16, layers=1, width=32, heads=2)).to(device), tokens(device)
    expected = results_of(model, lambda m: m(ids, ids))
    assert_same(results_of(compile_whole(model, device), lambda m: m(ids, ids)), expected)


@pytest.mark.parametrize("make_batch", [plain_batch, padded_batch, packed_batch])
def test_a_patched_llama_compiles(make_batch, device):
    stock = one_layer("llama", device)
    assert_trains_alike(compile_whole(patched_copy(stock), device), stock, loss_on(make_batch(device)))


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_one_dynamic_graph_serves_other_lengths(family):
    stock = one_layer(family, "cpu")
    model = compile_whole(patched_copy(stock), "cpu", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for ids in (tokens("cpu", 3, 12), tokens("cpu", 5, 9)):
            assert_trains_alike(model, stock, loss_on({"input_ids": ids, "labels": ids}, use_cache=False))


def test_a_patched_resnet_compiles(device):
    stock, images = tiny_resnet(device), torch.randn(4, 3, 16, 16, device=device, dtype=torch.float64)
    model = compile_whole(patched_copy(stock), device)
    assert_trains_alike(model, stock, lambda m: m(images).square().sum())
    torch.testing.assert_close(dict(model.named_buffers()), dict(stock.named_buffers()))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_llama_keeps_its_gradients(strict):
    stock, batch = one_layer("llama", "cpu"), {**plain_batch("cpu"), "use_cache": False}
    batch["labels"] = batch["labels"].clone()
    exported = torch.export.export(patched_copy(stock), (), batch, strict=strict).module()
    assert "fastops.linear_cross_entropy" in exported.code
    assert_trains_alike(exported, stock, loss_on(batch))


def test_an_exported_resnet_keeps_its_gradients():
    stock, images = tiny_resnet("cpu"), torch.randn(4, 3, 16, 16, dtype=torch.float64)
    exported = torch.export.export(patched_copy(stock), (images,)).module()
    assert_trains_alike(exported, stock, lambda m: m(images).square().sum())


def test_a_compiled_model_heeds_a_hook_and_says_so():
    stock, run = one_layer("llama", "cpu"), loss_on(padded_batch("cpu"))
    model = compile_whole(patched_copy(stock), "cpu")
    for each in (model, stock):
        each.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.warns(fastops.FallbackWarning, match="up_proj: it has a hook"):
        assert_trains_alike(model, stock, run)


def test_an_input_that_an_op_refuses_is_compiled_as_stock():
    model = patched_copy(torch.nn.ReLU())
    with pytest.warns(fastops.FallbackWarning, match="refuses"):
        assert torch.compile(lambda x: model(x), fullgraph=True, backend="eager")(torch.arange(-1, 2)).tolist() == [
            0,
            0,
            1,
        ]
