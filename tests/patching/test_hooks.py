"""Hooks and parametrizations see and do what they did, and a hook that has gone leaves the fusion as it was."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.utils.checkpoint import checkpoint

import fastops
from fastops.models import GPT, GPTConfig
from tests.patching.comparison import assert_same, assert_trains_alike, falls_back, ops_called, patched_copy, results_of
from tests.patching.language_models import every_family, loss_on, padded_batch, tiny_model, tokens
from tests.patching.test_cnns import small_resnet


def llama():
    return tiny_model("llama"), loss_on(padded_batch("cpu"))


def gpt2():
    return tiny_model("gpt2"), loss_on(padded_batch("cpu"))


def resnet():
    images = torch.randn(4, 3, 16, 16, dtype=torch.float64)
    return small_resnet("BasicBlock").double(), lambda model: model(images).square().sum()


def our_ops(run):
    return {name for name in ops_called(run) if name.lower().startswith("fastops")}


@pytest.mark.parametrize("make", [llama, gpt2, resnet])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
@pytest.mark.filterwarnings("ignore:.*[Bb]ackward hook")
def test_a_global_hook_sees_every_layer_and_then_goes(make, kind):
    stock, run = make()
    for module in stock.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
    if make is resnet and kind == "full_backward":
        pytest.skip("torch refuses such hooks before the stock block's in-place add")
    model = patched_copy(stock)
    before = our_ops(lambda: run(model))

    def seen_in(model):
        names, seen = {module: name for name, module in model.named_modules()}, []
        register = getattr(global_hooks, f"register_module_{kind}_hook")
        with register(lambda module, *values: seen.append((names.get(module), [type(value) for value in values]))):
            results_of(model, run)
        return sorted(seen, key=str)

    assert seen_in(model) == seen_in(stock)
    assert our_ops(lambda: run(model)) == before


def scaled(module, args, output):
    return (1.5 * output[0], *output[1:]) if isinstance(output, tuple) else 1.5 * output


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2"])
def test_a_hook_on_any_module_of_a_language_model_acts(family):
    stock, run = (
        tiny_model(family, num_hidden_layers=1, **({} if family == "gpt2" else {"layer_types": ["full_attention"]})),
        loss_on(padded_batch("cpu")),
    )
    model = patched_copy(stock)
    for name, _ in list(stock.named_modules())[2:]:
        with (
            model.get_submodule(name).register_forward_hook(scaled),
            stock.get_submodule(name).register_forward_hook(scaled),
        ):
            assert_same(run(model), run(stock))


def test_a_hook_that_is_there_at_patch_and_then_goes():
    stock, run = llama()
    expected = our_ops(lambda: run(patched_copy(stock)))
    with stock.lm_head.register_forward_hook(scaled), stock.model.layers[0].register_forward_pre_hook(lambda *_: None):
        assert "of its lm_head: it has a hook" in fastops.patch(stock, strict=True).on_pytorch[""]
    assert our_ops(lambda: run(stock)) == expected


@pytest.mark.parametrize("hooked", ["model.layers.1", "model.layers.1.self_attn"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_hook_may_edit_the_stock_mask(hooked, is_checkpointed):
    def knock_out(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., 8:, 7] = torch.finfo(mask.dtype).min
        return args, {**kwargs, "attention_mask": mask}

    stock, run = llama()
    model = patched_copy(stock)
    for each in (model, stock):
        each.get_submodule(hooked).register_forward_pre_hook(knock_out, with_kwargs=True)
        if is_checkpointed:
            each.gradient_checkpointing_enable()
    assert_trains_alike(model, stock, run)
    assert model.config._attn_implementation == "fastops"


def test_a_hook_sees_the_stock_mask_that_generate_has_made():
    stock, ids, seen = tiny_model("mistral").eval(), tokens("cpu"), []
    model, options = patched_copy(stock), {"max_new_tokens": 2, "do_sample": False, "disable_compile": True}
    for each in (model, stock):
        watch = lambda module, args, kwargs: seen.append(kwargs["attention_mask"])  # noqa: E731
        each.model.layers[0].register_forward_pre_hook(watch, with_kwargs=True)
        each.generate(ids, attention_mask=ids > 9, cache_implementation="static", **options)
    torch.testing.assert_close(seen[:2], seen[2:])


@every_family
def test_asking_for_hidden_states_leaves_the_fusion(family):
    model, ids = patched_copy(tiny_model(family)), tokens("cpu")
    before = our_ops(lambda: model(ids))
    with falls_back():
        assert our_ops(lambda: model(ids, output_hidden_states=True)) == our_ops(lambda: model(ids)) == before


def our_gpt():
    ids = tokens("cpu")
    return GPT(GPTConfig(67, 16, layers=1, width=32, heads=2)), lambda model: model(ids, ids)


@pytest.mark.parametrize(
    ("make", "hooked"),
    [(llama, "model.layers.0.mlp.up_proj"), (resnet, "layer1.1.bn1"), (resnet, "layer1"), (our_gpt, "blocks.0.mlp.up")],
)
@pytest.mark.parametrize("hooked_in", ["forward", "backward", "one of two forwards"])
@pytest.mark.slow
def test_checkpointing_survives_a_hook_that_comes_or_goes(make, hooked, hooked_in):
    stock, run = make()
    model = patched_copy(stock)

    def watched(is_watched):
        layer = model.get_submodule(hooked)
        return layer.register_forward_hook(lambda *_: None) if is_watched else contextlib.nullcontext()

    losses = []
    for is_watched in (hooked_in != "backward", hooked_in == "forward"):
        with watched(is_watched):
            losses.append(checkpoint(run, model, use_reentrant=False))
    with watched(hooked_in == "backward"):
        (sum(losses) / 2).backward()
    ours, expected = {name: p.grad for name, p in model.named_parameters()}, results_of(stock, run)
    assert_same(ours, {name: expected[name] for name in ours})


@pytest.mark.parametrize("layer", ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj", "lm_head"])
def test_a_parametrization_runs_once_in_each_forward(layer):
    stock, run = llama()
    model = patched_copy(stock)
    for each in (model, stock):
        torch.manual_seed(0)
        normed = nn.utils.parametrizations.spectral_norm(each.get_submodule(layer))
        nn.init.normal_(normed.parametrizations.weight.original)
    assert_trains_alike(model, stock, run)
    assert_same(model.state_dict(), stock.state_dict())


OUR_MODULES = {
    "MLP": lambda: (fastops.nn.MLP(8, 16), (3, 8)),
    "GatedMLP": lambda: (fastops.nn.GatedMLP(8, 16), (3, 8)),
    "NarrowMLP": lambda: (fastops.nn.NarrowMLP(8, 16, 4), (3, 8)),
    "TransformerBlock": lambda: (fastops.nn.TransformerBlock(8, 2, rotary=fastops.nn.RotaryEmbedding(4, 3)), (2, 3, 8)),
    "ConvBatchNorm2d": lambda: (fastops.nn.ConvBatchNorm2d(2, 4, 1), (3, 2, 2, 2)),
    "ResNet": lambda: (fastops.models.ResNet([1] * 4, bottleneck=False, width=2).layer2, (3, 2, 4, 4)),
}


@pytest.mark.parametrize("name", OUR_MODULES)
@pytest.mark.parametrize("means", ["hook", "global hook", "instance", "class"])
def test_our_own_modules_call_a_layer_that_does_something_else(name, means, monkeypatch):
    model, shape = OUR_MODULES[name]()
    x = torch.randn(shape)
    before, seen = our_ops(lambda: model(x)), []
    for layer in [module for module in list(model.modules())[1:] if not isinstance(module, nn.ModuleList)]:
        forward = type(layer).forward

        def noting(self, *args, forward=forward, **kwargs):
            seen.append(self)
            return forward(self, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            if means.endswith("hook"):
                register = layer.register_forward_hook if means == "hook" else global_hooks.register_module_forward_hook
                stack.enter_context(register(lambda module, *_: seen.append(module)))
            elif means == "class":
                stack.enter_context(monkeypatch.context()).setattr(type(layer), "forward", noting)
            else:
                stack.enter_context(monkeypatch.context()).setitem(vars(layer), "forward", noting.__get__(layer))
            seen.clear()
            model(x)
        assert seen.count(layer) == 1, layer
    assert our_ops(lambda: model(x)) == before


def test_our_own_module_says_so_once():
    model, x = fastops.nn.MLP(8, 16), torch.randn(3, 8)
    nn.utils.parametrizations.weight_norm(model.up)
    with falls_back("MLP calls its layers one by one, because of its up: it is a torch.nn.utils.parametrize."):
        assert_same(model(x), model(x))
