"""timm's norms, Attention, Mlp and transformer Block, patched against stock."""

import copy

import pytest
import torch
from torch import nn

import fastops
from tests.patching.calls import TORCH_ATTENTION, assert_alike, assert_alike_under_autocast, causal, outcome, randomised
from tests.patching.comparison import falls_back, ops_called, patched_copy, runs_our_ops

timm = pytest.importorskip("timm")
layers, Block = timm.layers, timm.models.vision_transformer.Block

# The bias of a LayerNorm on the keys would have no gradient but rounding.
QK_NORM = {"qk_norm": True, "norm_layer": layers.RmsNorm}


def tokens(device, dtype=torch.float64):
    return torch.randn(3, 5, 16, dtype=dtype, device=device)


def images(device, dtype=torch.float64, layout=torch.channels_last):
    return torch.randn(2, 16, 3, 4, dtype=dtype, device=device).contiguous(memory_format=layout)


def doubled(module, args, output):
    return 2 * output


NORMS = ["LayerNorm", "LayerNorm2d", "RmsNorm", "RmsNorm2d"]


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("name", NORMS)
def test_norms(device, name, affine):
    stock = randomised(getattr(layers, name)(16, eps=0.1, affine=affine), device)
    model, x = patched_copy(stock, strict=True), (images if name.endswith("2d") else tokens)(device)
    ours, theirs = assert_alike(model, stock, x)
    assert ours["output 0"].stride() == theirs["output 0"].stride() and runs_our_ops(lambda: model(x))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_gives_the_stock_dtype_under_autocast(device, name, dtype):
    stock, x = getattr(layers, name)(16).to(device), (images if name.endswith("2d") else tokens)(device, dtype)
    with torch.autocast(device, torch.bfloat16), falls_back():
        assert patched_copy(stock)(x).dtype == stock(x).dtype


@pytest.mark.parametrize(("name", "says"), [("LayerNorm2d", []), ("RmsNorm2d", ["not channels-last"])])
def test_a_contiguous_image_comes_back_in_the_stock_layout(device, name, says):
    stock, x = randomised(getattr(layers, name)(16), device), images(device, layout=torch.contiguous_format)
    ours, theirs = assert_alike(patched_copy(stock), stock, x, says=says)
    assert ours["output 0"].stride() == theirs["output 0"].stride()


@pytest.mark.parametrize("name", NORMS)
def test_a_fast_norm_is_left(name, monkeypatch):
    monkeypatch.setattr(layers.norm, "is_fast_norm", lambda: True)
    assert "_fast_norm=True" in fastops.patch(getattr(layers, name)(16)).left[""]


@pytest.mark.parametrize("name", ["GELU", "GELUTanh"])
def test_gelus(device, name):
    stock = getattr(layers.activations, name)()
    assert_alike(patched_copy(stock, strict=True), stock, tokens(device))


def masks(kind, device):
    padded = torch.arange(5, device=device) < torch.tensor([5, 3, 1], device=device)[:, None, None, None]
    return {
        "none": {},
        "causal": {"is_causal": True},
        "padding": {"attn_mask": padded},
        "boolean": {"attn_mask": ~causal(5, 5, device)},
        "float": {"attn_mask": torch.randn(1, 2, 5, 5, dtype=torch.float64, device=device)},
    }[kind]


every_mask = pytest.mark.parametrize("mask", ["none", "causal", "padding", "boolean", "float"])


@every_mask
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"qkv_bias": True, "proj_bias": False, "attn_head_dim": 12, "dim_out": 6},
        {"qk_norm": True, "scale_norm": True, "gated": True, "norm_layer": layers.RmsNorm},
    ],
    ids=["plain", "sizes", "extras"],
)
def test_attention(device, options, mask):
    stock = randomised(layers.Attention(16, 2, **options), device)
    model, x, given = patched_copy(stock, strict=True), tokens(device), masks(mask, device)
    assert_alike(model, stock, x, **given)
    assert not ops_called(lambda: model(x, **given)) & TORCH_ATTENTION


def test_attention_that_shows_its_weights_stays_stock():
    stock, seen = randomised(Block(16, 2), "cpu"), []
    model = patched_copy(stock)
    for block in (model, stock):
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda module, args, output: seen.append(output))
    assert_alike(model, stock, tokens("cpu"), says=["fused_attn=False"] * 2)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("act", [nn.GELU, nn.ReLU, nn.SiLU, layers.activations.GELU, layers.activations.GELUTanh])
def test_mlp(device, act):
    stock = randomised(layers.Mlp(16, 24, 6, act_layer=act, bias=(True, False)), device)
    model = copy.deepcopy(stock)
    assert fastops.patch(model, strict=True).replaced[""] == "mlp"
    assert_alike(model, stock, images(device).permute(0, 2, 3, 1))


@pytest.mark.parametrize("options", [{"use_conv": True}, {"norm_layer": nn.LayerNorm}, {"act_layer": nn.Mish}], ids=str)
def test_another_mlp_only_calls_its_layers(device, options):
    stock = randomised(layers.Mlp(16, 24, **options), device)
    model = copy.deepcopy(stock)
    report = fastops.patch(model, strict=True)
    assert "" not in report.replaced and not report.on_pytorch
    assert_alike(model, stock, (images if "use_conv" in options else tokens)(device))


def is_one_node(output):
    return "TransformerBlock" in output.grad_fn.next_functions[0][0].name()


@every_mask
@pytest.mark.parametrize(
    "options",
    [{"qkv_bias": True}, {"norm_layer": layers.RmsNorm, "proj_bias": False}, {"norm_layer": nn.LayerNorm}],
    ids=["plain", "rms", "torch's norm"],
)
def test_a_block_is_one_node(device, any_block_size, options, mask):
    stock = randomised(Block(16, 2, **options), device)
    ours, _ = assert_alike(patched_copy(stock, strict=True), stock, tokens(device), **masks(mask, device))
    assert is_one_node(ours["output 0"])


@pytest.mark.parametrize("options", [{"init_values": 0.5}, QK_NORM, {"drop_path": 1.0}], ids=["scale", "qk", "drop"])
def test_a_block_with_more_layers_keeps_its_forward_and_reports_its_sums(device, options):
    stock = randomised(Block(16, 2, **options), device)
    model = copy.deepcopy(stock)
    report = fastops.patch(model)
    assert "+" in report.on_pytorch[""] and {"attn", "mlp", "norm1"} <= report.replaced.keys()
    assert_alike(model, stock, tokens(device))


def test_a_block_whose_norms_have_no_weights_says_so(device):
    stock = randomised(Block(16, 2, norm_layer=lambda width, **_: layers.LayerNorm(width, affine=False)), device)
    assert_alike(patched_copy(stock), stock, tokens(device), says=["unusual shapes"])


@pytest.mark.parametrize("name", ["attn.attn_drop", "attn.proj_drop", "mlp.drop1", "mlp.drop2"])
def test_each_dropout_is_in_its_place(device, name):
    stock = randomised(Block(16, 2), device)
    model = patched_copy(stock)
    for block in (model, stock):
        block.get_submodule(name).p = 1.0
    assert_alike(model, stock, tokens(device), says=["dropout inside its MLP"] * (name == "mlp.drop1"))
    assert_alike(model.eval(), stock.eval(), tokens(device))


def test_a_hook_on_any_layer_of_a_block_is_heeded():
    whole, x = randomised(Block(16, 2), "cpu"), tokens("cpu")
    for name, _ in whole.named_modules():
        stock, model = copy.deepcopy(whole), patched_copy(whole)
        for block in (model, stock):
            block.get_submodule(name).register_forward_hook(doubled)
        torch.testing.assert_close(outcome(model, x), outcome(stock, x), msg=name)


@pytest.mark.parametrize("options", [{}, QK_NORM], ids=["block", "layers"])
def test_autocast(device, options):
    stock = randomised(Block(16, 2, **options), device, torch.float32)
    assert_alike_under_autocast(stock, tokens(device, torch.float32))


MODELS = {
    "vit_tiny_patch16_224": {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2},
    "convnext_tiny": {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16), "ls_init_value": 0.5},
}


@pytest.mark.parametrize("name", MODELS)
def test_whole_models(device, name):
    stock = randomised(timm.create_model(name, num_classes=4, **MODELS[name]), device)
    model = copy.deepcopy(stock)
    left = fastops.patch(model).left
    assert not [path for path in left if type(model.get_submodule(path)).__module__.startswith("timm.layers.norm")]
    assert_alike(model, stock, torch.randn(2, 3, 32, 32, dtype=torch.float64, device=device))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, QK_NORM], ids=["block", "layers"])
def test_compiles_whole(device, options):
    stock, x = randomised(Block(16, 2, **options), device), tokens(device)
    model = patched_copy(stock)
    torch.compiler.reset()
    model.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    with falls_back():
        ours = outcome(model, x)
    torch.testing.assert_close(ours, outcome(stock, x))
