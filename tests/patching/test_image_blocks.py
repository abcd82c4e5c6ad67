"""The blocks of timm's ConvNeXt and EfficientNet and of diffusers' U-Nets, patched against stock."""

import copy

import pytest
import torch
from torch import nn

import fastops
from tests.patching.calls import assert_alike, assert_alike_under_autocast, our_nodes, outcome, randomised
from tests.patching.comparison import assert_same, falls_back, patched_copy

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
resnet = pytest.importorskip("diffusers.models.resnet")
ConvNeXtBlock, mobile = timm.models.convnext.ConvNeXtBlock, timm.models._efficientnet_blocks

SQUEEZED = {"act_layer": nn.SiLU, "se_layer": mobile.SqueezeExcite}
BLOCKS = {
    "convnext": lambda: ConvNeXtBlock(16, ls_init_value=0.5),
    "convnext, unscaled": lambda: ConvNeXtBlock(16, ls_init_value=None, conv_bias=False),
    "convnext, with a shortcut": lambda: ConvNeXtBlock(16, 32, stride=2, ls_init_value=0.5),
    "inverted": lambda: mobile.InvertedResidual(16, 16, exp_ratio=2, **SQUEEZED),
    "inverted, strided": lambda: mobile.InvertedResidual(16, 8, stride=2, exp_ratio=2),
    "separable": lambda: mobile.DepthwiseSeparableConv(16, 16, **SQUEEZED),
    "separable, activated": lambda: mobile.DepthwiseSeparableConv(16, 16, pw_act=True),
    "excitation": lambda: mobile.SqueezeExcite(16, act_layer=nn.SiLU),
    "excitation, of a ResNet": lambda: timm.layers.SEModule(16, bias=False),
    "excitation, of torchvision": lambda: torchvision.ops.SqueezeExcitation(16, 3),
    "diffusers": lambda: resnet.ResnetBlock2D(in_channels=16, temb_channels=8, groups=4, output_scale_factor=2.0),
    "diffusers, with a shortcut": lambda: resnet.ResnetBlock2D(
        in_channels=16, out_channels=8, temb_channels=8, groups=2, skip_time_act=True, non_linearity="relu"
    ),
    "diffusers, timeless": lambda: resnet.ResnetBlock2D(in_channels=16, temb_channels=None, groups=4),
}
EXCITATIONS = [name for name in BLOCKS if name.startswith("excitation")]
every_block = pytest.mark.parametrize("name", BLOCKS)
LAYOUTS = [torch.contiguous_format, torch.channels_last]


def block_and_arguments(name, device, dtype=torch.float64, layout=torch.channels_last):
    x = torch.randn(3, 16, 6, 4, dtype=dtype, device=device).contiguous(memory_format=layout)
    times = [None if "timeless" in name else torch.randn(3, 8, dtype=dtype, device=device)]
    return randomised(BLOCKS[name](), device, dtype), (x, *times * name.startswith("diffusers"))


@every_block
@pytest.mark.parametrize("is_training", [True, False])
def test_results_strides_and_buffers(device, name, is_training):
    for weights in LAYOUTS:
        for images in LAYOUTS:
            stock, arguments = block_and_arguments(name, device, layout=images)
            # In float64, torch's convolutions on a GPU may ignore the layout.
            narrow = copy.deepcopy(stock.to(memory_format=weights).train(is_training)).float()
            model = copy.deepcopy(stock)
            assert fastops.patch(model).replaced[""] == "block"
            assert_alike(model, stock, *arguments)
            assert_same(*[{key: x.double() for key, x in each.named_buffers()} for each in (model, stock)], 1e-12)
            arguments = [x if x is None else x.float() for x in arguments]
            assert patched_copy(narrow)(*arguments).stride() == narrow(*arguments).stride(), (weights, images)


@every_block
def test_autocast(device, name):
    stock, arguments = block_and_arguments(name, device, torch.float32)
    assert_alike_under_autocast(stock, *arguments)


@every_block
def test_on_the_kernels(kernels, name):
    stock, arguments = block_and_arguments(name, kernels.device, torch.float32)
    assert_alike_under_autocast(stock, *arguments)


@every_block
def test_each_gradient_alone_and_its_own_derivatives(name):
    # torch 2.10's own group norm crashes on a frozen channels-last input.
    stock, arguments = block_and_arguments(name, "cpu", layout=LAYOUTS[torch.__version__ >= "2.14"])
    model, given = patched_copy(stock), [x for x in arguments if x is not None]

    def derivatives(block, trained):
        tensors = [*given, *block.parameters()]
        for place, x in enumerate(tensors):
            x.requires_grad_(trained in (place, None))
        wanted = [x for x in tensors if x.requires_grad]
        first = torch.autograd.grad(block(*arguments).sin().sum(), wanted, materialize_grads=True)
        again = torch.autograd.grad(block(*arguments).sin().sum(), wanted, create_graph=True, materialize_grads=True)
        return first, torch.autograd.grad(sum(x.square().sum() for x in again), wanted, materialize_grads=True)

    for trained in (None, *range(len(given) + len(list(stock.parameters())))):
        torch.testing.assert_close(derivatives(model, trained), derivatives(stock, trained), msg=str(trained))


@pytest.mark.parametrize("name", ["convnext", "inverted", "excitation", "diffusers, with a shortcut"])
def test_a_block_is_one_node(name):
    stock, arguments = block_and_arguments(name, "cpu", torch.float32)
    stock.to(memory_format=torch.channels_last)
    arguments = [x.to(torch.float32 if name == "convnext" else torch.bfloat16) for x in arguments]
    arguments[0].requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        ours = our_nodes(patched_copy(stock)(*arguments))
    assert len(ours) == 1 + name.startswith("diffusers"), ours  # Its time embedding has a layer.


def test_a_diffusion_block_drops_the_same_in_both_passes(device):
    block = randomised(resnet.ResnetBlock2D(in_channels=4, temb_channels=2, groups=2, dropout=0.5), device)
    fastops.patch(block)
    inputs = [
        torch.randn(size, dtype=torch.float64, device=device, requires_grad=True) for size in ((2, 4, 3, 3), (1, 2))
    ]

    def run(seed, *inputs):
        torch.manual_seed(seed)
        return block(*inputs)

    with falls_back():
        assert not torch.equal(run(0, *inputs), run(1, *inputs))
    assert torch.autograd.gradcheck(lambda *inputs: run(0, *inputs), inputs, fast_mode=True)


def test_a_hard_gate(device):
    """In float32, since torch's derivative is no more exact."""
    stock = randomised(mobile.SqueezeExcite(16, gate_layer="hard_sigmoid"), device, torch.float32)
    x, model = 5 * torch.randn(3, 16, 2, 2, device=device), patched_copy(stock)
    assert our_nodes(model(x)) == ["FastopsSqueezeExciteBackward"]
    assert_same(outcome(model, x), outcome(stock, x))


def test_a_tiny_layer_scale_survives_float16(device):
    stock = ConvNeXtBlock(16, ls_init_value=1e-8).to(device)
    x, outputs = torch.zeros(2, 16, 4, 4, device=device), []
    for block in (patched_copy(stock), stock):
        with torch.autocast(device, torch.float16), falls_back():
            outputs.append(block(x))
    assert outputs[1].abs().max() > 0
    assert_same(*outputs, 1e-2)


@pytest.mark.parametrize("name", ["convnext", "inverted", "separable"])
def test_drop_path_draws_what_it_did(device, name):
    stock, arguments = block_and_arguments(name, device)
    stock.drop_path, results = timm.layers.DropPath(0.5), []
    for block in (patched_copy(stock), stock):
        torch.manual_seed(1)
        results.append(outcome(block, *arguments))
    assert_same(*results, 1e-12)


@pytest.mark.parametrize("name", ["convnext", "inverted", "separable", "diffusers, with a shortcut", *EXCITATIONS])
def test_a_hook_on_any_layer_is_heeded(name):
    whole, arguments = block_and_arguments(name, "cpu")
    for path, _ in whole.named_modules():
        stock, model = copy.deepcopy(whole), patched_copy(whole)
        for block in (model, stock):
            block.get_submodule(path).register_forward_hook(lambda module, args, output: output.sin())
        torch.testing.assert_close(outcome(model, *arguments), outcome(stock, *arguments), msg=path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConvNeXtBlock(16, conv_mlp=True),
        lambda: ConvNeXtBlock(16, use_grn=True),
        lambda: mobile.InvertedResidual(16, 16, act_layer=nn.Hardswish),
        lambda: mobile.InvertedResidual(16, 16, stride=2, s2d=1),
        lambda: timm.layers.SEModule(16, add_maxpool=True),
        lambda: timm.layers.SEModule(16, norm_layer=nn.BatchNorm2d),
        lambda: mobile.SqueezeExcite(16, gate_layer=nn.Tanh),
        lambda: resnet.ResnetBlock2D(in_channels=16, groups=4, up=True),
        lambda: resnet.ResnetBlock2D(in_channels=16, groups=4, time_embedding_norm="scale_shift"),
    ],
)
def test_another_block_keeps_its_forward(make):
    assert "" not in fastops.patch(make()).replaced


def test_a_registered_rule_goes_before_ours(monkeypatch):
    monkeypatch.setattr(fastops.patching.catalog, "_registered", {})
    fastops.patching.register(ConvNeXtBlock)(lambda self, x: -x)
    x = torch.randn(1, 16, 2, 2)
    assert torch.equal(patched_copy(ConvNeXtBlock(16))(x), -x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convnext", "inverted", "diffusers", "excitation"])
def test_compiles_whole(device, name):
    stock, arguments = block_and_arguments(name, device)
    model = patched_copy(stock)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    with falls_back():
        ours = outcome(model, *arguments)
    torch.testing.assert_close(ours, outcome(stock, *arguments))
