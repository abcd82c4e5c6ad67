"""torch.nn's transformer layers and their stacks, patched and as our own modules, against stock."""

import copy
from types import MethodType

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastops
from tests.patching.calls import (
    TORCH_ATTENTION,
    additive,
    assert_alike,
    assert_alike_under_autocast,
    causal,
    outcome,
    padding,
    randomised,
)
from tests.patching.comparison import falls_back, ops_called, patched_copy

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:.*nested.tensor")

BATCH, WIDTH, LENGTH, MEMORY = 3, 16, 5, 7
every_order = pytest.mark.parametrize("norm_first", [False, True], ids=["post", "pre"])
every_layout = pytest.mark.parametrize("batch_first", [False, True], ids=["length_first", "batch_first"])
every_layer = pytest.mark.parametrize("kind", ["Encoder", "Decoder"])


def make(kind, device, dtype=torch.float64, library=nn, **options):
    layer = getattr(library, f"Transformer{kind}Layer")(
        WIDTH, 2, 24, **{"dropout": 0.0, "batch_first": True, **options}
    )
    return randomised(layer, device, dtype)


def stack(device, library=nn, **options):
    layers = library.TransformerEncoder(make("Encoder", device, library=library, **options), 2, nn.LayerNorm(WIDTH))
    return randomised(layers, device)


def tokens(model, length=LENGTH):
    attention = next(module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
    shape = (BATCH, length, WIDTH) if attention.batch_first else (length, BATCH, WIDTH)
    return torch.randn(shape).to(attention.in_proj_weight)


def inputs(layer):
    return [tokens(layer), tokens(layer, MEMORY)] if hasattr(layer, "multihead_attn") else [tokens(layer)]


def encoder_masks(kind, device):
    """The mask, the padding and the hint."""
    future, padded = causal(LENGTH, LENGTH, device), padding(BATCH, LENGTH, device)
    scores = torch.randn(2 * BATCH, LENGTH, LENGTH, dtype=torch.float64, device=device)
    return {
        "none": (),
        "padding": (None, padded),
        "causal": (future,),
        "hinted": (future, None, True),
        "both": (future, padded),
        "float": (scores, additive(padded)),
        "float, and padding": (scores[0], padded),
    }[kind]


MASKS = ["none", "padding", "causal", "hinted", "both", "float", "float, and padding"]


@every_order
@every_layout
@pytest.mark.parametrize("masks", MASKS)
def test_the_encoder_layer_and_its_stack(device, masks, batch_first, norm_first):
    options = {"batch_first": batch_first, "norm_first": norm_first}
    for stock in (make("Encoder", device, **options), stack(device, **options)):
        assert_alike(patched_copy(stock, strict=True), stock, tokens(stock), *encoder_masks(masks, device))


@every_order
@every_layout
@pytest.mark.parametrize("masks", ["none", "hinted", "boolean", "float"])
def test_the_decoder_layer(device, masks, batch_first, norm_first):
    stock = make("Decoder", device, batch_first=batch_first, norm_first=norm_first)
    futures = [causal(LENGTH, length, device) for length in (LENGTH, MEMORY)]
    boolean = [*futures, *[padding(BATCH, length, device) for length in (LENGTH, MEMORY)]]
    given = {
        "none": [],
        "hinted": [*futures, None, None, True, True],
        "boolean": boolean,
        "float": [additive(mask) + torch.randn_like(mask, dtype=torch.float64) for mask in boolean],
    }[masks]
    assert_alike(patched_copy(stock, strict=True), stock, *inputs(stock), *given)


@every_order
def test_a_whole_transformer(device, norm_first):
    stock = randomised(nn.Transformer(WIDTH, 2, 2, 2, 24, 0.0, norm_first=norm_first), device)
    model, padded = copy.deepcopy(stock), padding(BATCH, MEMORY, device)
    report = fastops.patch(model, strict=True)
    assert report.replaced["encoder"] == report.replaced["decoder.layers.1"] == "block"
    given = [tokens(stock, MEMORY), tokens(stock)]
    masks = {"tgt_mask": causal(LENGTH, LENGTH, device), "src_key_padding_mask": padded}
    assert_alike(model, stock, *given, **masks, memory_key_padding_mask=padded)
    assert not ops_called(lambda: model(*given, **masks)) & TORCH_ATTENTION


def test_the_stack_hands_the_kernel_padding_and_causality_and_no_dense_mask(device, monkeypatch):
    model, attend, seen = patched_copy(stack(device)), fastops.functional.packed_flash_attention, []
    monkeypatch.setattr(
        fastops.functional,
        "packed_flash_attention",
        lambda qkv, **options: seen.append(options.keys() - {"dropout_p"}) or attend(qkv, **options),
    )
    model(tokens(model), *encoder_masks("padding", device))
    model(tokens(model), additive(causal(LENGTH, LENGTH, device)))
    assert seen == [{"key_mask"}] * 2 + [{"causal"}] * 2


@every_layer
@every_order
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu", "bias": False},
        {"activation": nn.functional.silu, "layer_norm_eps": 0.1},
        {"activation": nn.GELU("tanh")},
        {"activation": nn.ReLU(inplace=True)},
    ],
    ids=["gelu", "silu", "tanh", "relu"],
)
def test_options(device, kind, norm_first, options):
    stock = make(kind, device, norm_first=norm_first, **options)
    stock = copy.deepcopy(stock)  # A copy of torch's decoder layer has ReLU in the place of a module.
    assert_alike(patched_copy(stock), stock, *inputs(stock))
    assert_alike(patched_copy(stock), stock, *[x[0] for x in inputs(stock)])


@pytest.mark.parametrize("kind", ["Encoder", "Decoder", "stack"])
def test_our_modules_start_and_compute_as_torch_s(device, kind):
    models = []
    for library in (fastops.nn, nn):
        torch.manual_seed(0)
        models.append(stack(device, library) if kind == "stack" else make(kind, device, library=library))
    ours, stock = models
    given = [*inputs(stock), causal(LENGTH, LENGTH, device)]
    assert isinstance(ours, type(stock)) and not ops_called(lambda: ours(*given)) & TORCH_ATTENTION
    assert_alike(ours, stock, *given)
    for model in models:
        next(module for module in model.modules() if isinstance(module, nn.LayerNorm)).register_forward_hook(doubled)
    assert_alike(ours, stock, *given, says=["it has a hook"])


@every_layer
@every_order
def test_each_dropout_is_in_its_place(device, kind, norm_first):
    whole = make(kind, device, norm_first=norm_first)
    for name, module in whole.named_modules():
        if isinstance(module, nn.Dropout | nn.MultiheadAttention):
            stock = copy.deepcopy(whole)
            setattr(stock.get_submodule(name), "p" if isinstance(module, nn.Dropout) else "dropout", 1.0)
            model = patched_copy(stock)
            assert_alike(model, stock, *inputs(stock))
            for each in (model, stock):
                each.get_submodule(name).eval()
            assert_alike(model, stock, *inputs(stock))


@every_layer
@every_order
def test_checkpointing_draws_the_same_dropout(device, kind, norm_first):
    model, results = patched_copy(make(kind, device, norm_first=norm_first, dropout=0.3)), []
    x, *more = inputs(model)
    for run in (model, lambda *args: checkpoint(model, *args, use_reentrant=False), model):
        torch.manual_seed(len(results) // 2)
        results.append(torch.autograd.grad(run(x, *more).square().sum(), list(model.parameters())))
    torch.testing.assert_close(results[0], results[1])
    assert not torch.allclose(results[0][0], results[2][0])


@every_layer
@every_order
def test_autocast(device, kind, norm_first):
    stock = make(kind, device, torch.float32, norm_first=norm_first, activation="gelu")
    assert_alike_under_autocast(stock, *inputs(stock), causal(LENGTH, LENGTH, device))


@every_order
def test_frozen_layers(device, norm_first):
    stock = make("Encoder", device, norm_first=norm_first)
    for layer in (stock.self_attn, stock.norm1, stock.linear2):
        layer.requires_grad_(False)
    assert_alike(patched_copy(stock), stock, tokens(stock))


@every_order
@pytest.mark.parametrize("masks", ["none", "causal", "hinted", "both"])
def test_inference_runs_our_ops(device, masks, norm_first):
    stock = stack(device, norm_first=norm_first).eval()
    model, given = patched_copy(stock), [tokens(stock), *encoder_masks(masks, device)]
    with torch.no_grad():
        assert_alike(model, stock, *given)
        assert not ops_called(lambda: model(*given)) & TORCH_ATTENTION


@torch.no_grad()
def test_inference_stays_pytorch_s_where_its_fast_path_computes_something_else(device):
    stock = stack(device).eval()
    padded = encoder_masks("padding", device)
    ours, _ = assert_alike(patched_copy(stock), stock, tokens(stock), *padded, says=["nested", "drops the padded"])
    assert torch.equal(ours["output 0"][-1, -1], stock.norm.bias)

    stock = make("Encoder", device).eval()
    mask = torch.randn(LENGTH, LENGTH, dtype=torch.float64, device=device).triu(1)
    assert_alike(patched_copy(stock), stock, tokens(stock), mask, says=["reads a float mask as a boolean"])

    stock = make("Encoder", device, activation=nn.GELU("tanh")).eval()
    assert_alike(patched_copy(stock), stock, tokens(stock), says=["another activation"])


def doubled(module, args, output):
    return (2 * output[0], None) if isinstance(output, tuple) else 2 * output


@every_layer
def test_a_hook_on_any_layer_is_heeded(kind):
    whole = make(kind, "cpu", norm_first=True)
    for name, _ in whole.named_children():
        stock, model = copy.deepcopy(whole), patched_copy(whole)
        handles = [each.get_submodule(name).register_forward_hook(doubled) for each in (model, stock)]
        assert_alike(model, stock, *inputs(stock), says=["it has a hook"])
        handles[0].remove()
        assert_alike(model, whole, *inputs(stock))


def test_a_hook_in_a_stack_sees_the_masks_that_torch_makes():
    model, seen = patched_copy(stack("cpu")), []
    model.layers[1].register_forward_pre_hook(lambda _, args, options: seen.append(options), with_kwargs=True)
    with falls_back("it has a hook"):
        model(tokens(model), *encoder_masks("padding", "cpu"))
    assert torch.equal(seen[0]["src_key_padding_mask"], additive(padding(BATCH, LENGTH, "cpu")))


CHANGES = {
    "its activation is not": lambda layer: setattr(layer, "activation", torch.tanh),
    "its _ff_block": lambda layer: setattr(layer, "_ff_block", MethodType(lambda self, x: x.sin(), layer)),
    "RMSNorm": lambda layer: setattr(layer, "norm2", nn.RMSNorm(WIDTH, dtype=torch.float64)),
}


@every_layer
@pytest.mark.parametrize("change", CHANGES)
def test_what_is_changed_later_is_heeded(kind, change):
    stock = make(kind, "cpu")
    model = patched_copy(stock)
    for layer in (model, stock):
        CHANGES[change](layer)
    assert_alike(model, stock, *inputs(stock), says=[change])


def test_skipping_attention_leaves_the_layers_around_it():
    model = stack("cpu")
    report = fastops.patch(model, skip="attention")
    assert report.left.keys() == {"", "layers.0", "layers.1", "layers.0.self_attn", "layers.1.self_attn"}


@pytest.mark.slow
@every_order
def test_compiles_whole(device, norm_first):
    for stock in (stack(device, norm_first=norm_first), make("Decoder", device, norm_first=norm_first)):
        model, given = patched_copy(stock), [*inputs(stock), causal(LENGTH, LENGTH, device)]
        torch.compiler.reset()
        model.compile(fullgraph=True, dynamic=True, backend="aot_eager")
        with falls_back():
            ours = outcome(model, *given)
        torch.testing.assert_close(ours, outcome(stock, *given))


@every_order
@every_layout
def test_on_the_kernels(kernels, batch_first, norm_first):
    stock = randomised(nn.Transformer(WIDTH, 2, 1, 1, 24, 0.0, batch_first=batch_first, norm_first=norm_first), "cpu")
    stock, padded = stock.to(kernels.device), padding(BATCH, MEMORY, kernels.device)
    masks = {"src_key_padding_mask": padded, "memory_key_padding_mask": padded}
    future = causal(LENGTH, LENGTH, kernels.device)
    assert_alike(patched_copy(stock), stock, tokens(stock, MEMORY), tokens(stock), tgt_mask=future, **masks)
