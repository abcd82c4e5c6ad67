"""diffusers' Attention, patched against stock."""

import copy

import pytest
import torch

import fastops
from tests.patching.calls import assert_alike, assert_alike_under_autocast, our_nodes, outcome, randomised
from tests.patching.comparison import falls_back, patched_copy

processors = pytest.importorskip("diffusers.models.attention_processor")

OF_IMAGES = {"norm_num_groups": 4, "residual_connection": True, "bias": True}
# The options, and the shapes of the input and of the context.
KINDS = {
    "images": (OF_IMAGES, [(2, 16, 3, 5)]),
    "images, rescaled": ({"rescale_output_factor": 2.0}, [(2, 16, 3, 5)]),
    "tokens": ({}, [(2, 7, 16)]),
    "tokens, normed": (OF_IMAGES, [(2, 7, 16)]),
    "cross": ({"cross_attention_dim": 24}, [(2, 7, 16), (2, 4, 24)]),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def attention_and_inputs(kind, device="cpu", dtype=torch.float64, **more):
    options, shapes = KINDS[kind]
    attention = randomised(processors.Attention(16, heads=2, dim_head=8, **options, **more), device, dtype)
    return attention, [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


@every_kind
@pytest.mark.parametrize("is_recorded", [True, False])
def test_results_and_strides(device, kind, is_recorded):
    stock, (x, *context) = attention_and_inputs(kind, device)
    model = copy.deepcopy(stock)
    assert fastops.patch(model).replaced[""] == "attention"
    for laid_out in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
        with torch.set_grad_enabled(is_recorded), falls_back():
            sides = [outcome(each, laid_out, *context, temb=None) for each in (model, stock)]
        torch.testing.assert_close(*sides, rtol=0, atol=1e-11)  # The keys' bias has a gradient of zero.
        assert sides[0]["output 0"].stride() == sides[1]["output 0"].stride()
    assert any("Attention" in name for name in our_nodes(model(x, *context)))


@pytest.mark.parametrize("kind", ["images, rescaled", "tokens", "cross"])
def test_autocast(device, kind):
    stock, inputs = attention_and_inputs(kind, device, torch.float32)
    assert_alike_under_autocast(stock, *inputs)


def test_a_hook_on_any_layer_is_heeded():
    whole, inputs = attention_and_inputs("images")
    for path, _ in whole.named_modules():
        stock, model = copy.deepcopy(whole), patched_copy(whole)
        for each in (model, stock):
            each.get_submodule(path).register_forward_hook(lambda module, args, output: output.sin())
        torch.testing.assert_close(outcome(model, *inputs), outcome(stock, *inputs), msg=path)


def test_a_mask_or_another_processor_runs_as_stock():
    stock, (x,) = attention_and_inputs("tokens")
    model, mask = patched_copy(stock), torch.randn(2, 1, 7, dtype=x.dtype)
    assert_alike(model, stock, x, attention_mask=mask, says=["a mask"])
    for each in (model, stock):
        each.set_processor(processors.AttnProcessor())
    assert_alike(model, stock, x, says=["its processor"])
    assert "" not in fastops.patch(attention_and_inputs("tokens", qk_norm="layer_norm")[0]).replaced


@pytest.mark.slow
def test_compiles_whole():
    stock, inputs = attention_and_inputs("images")
    model = patched_copy(stock)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    with falls_back():
        ours = outcome(model, *inputs)
    torch.testing.assert_close(ours, outcome(stock, *inputs))
