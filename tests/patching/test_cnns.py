"""CNNs from torchvision and timm, and Sequentials, patched against stock. Float64 keeps ReLU's kinks on one side."""

import copy

import pytest
import torch
from torch import nn

import fastops
from fastops.monitor.recording import recorded_work
from fastops.ops.image.conv_kernels import conv_forward
from tests.cases.activation import hardsigmoid, hardswish
from tests.patching.comparison import assert_same, falls_back, ops_called, patched_copy, results_of

FLOAT64_RELATIVE_ERROR = 1e-8


def make(name, **options):
    library, model = name.split("/")
    if library == "timm":
        return pytest.importorskip("timm").create_model(model, num_classes=10, zero_init_last=False, **options)
    return pytest.importorskip("torchvision").models.get_model(model, num_classes=10, **options)


def small_resnet(block="Bottleneck"):
    resnet = pytest.importorskip("torchvision").models.resnet
    return resnet.ResNet(getattr(resnet, block), [2, 1, 1, 1], num_classes=10)


def assert_agree(model, stock, images):
    """In training, and then in eval mode on the statistics that training has left."""
    upstream = torch.randn(1000, dtype=images.dtype, device=images.device)

    def run(model):
        output = model(images).flatten()
        return output @ upstream[: len(output)]

    for is_training in (True, False):
        ours, theirs = (results_of(m.train(is_training), run) for m in (model, stock))
        # A bias before a batch norm has a gradient of zero, so all are measured against the largest.
        allowed = FLOAT64_RELATIVE_ERROR * max(x.abs().max() for x in theirs.values())
        assert [name for name in theirs if not (ours[name] - theirs[name]).abs().max() <= allowed] == []
        torch.testing.assert_close(dict(model.named_buffers()), dict(stock.named_buffers()))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("torchvision/resnet50", {}),
        ("torchvision/mobilenet_v3_small", {"dropout": 0.0}),
        ("torchvision/resnext50_32x4d", {}),
        ("timm/resnet18", {"channels": (8, 8, 16, 16)}),
        ("timm/resnet14t", {"channels": (8, 8, 16, 16), "act_layer": "silu"}),
    ],
)
@pytest.mark.slow
def test_models_agree(name, options, device):
    stock = make(name, **options).to(device, torch.float64)
    model = copy.deepcopy(stock)
    report = fastops.patch(model, strict=True)
    assert "block" in report.replaced.values()
    for module in stock.modules():  # torch's own gradients of these have float32 constants.
        module.forward = {nn.Hardsigmoid: hardsigmoid, nn.Hardswish: hardswish}.get(type(module), module.forward)
    with falls_back():
        assert_agree(model, stock, torch.randn(3, 3, 32, 32, device=device, dtype=torch.float64))


def test_a_resnet_runs_fused():
    model = patched_copy(small_resnet())
    called = ops_called(lambda: model(torch.randn(2, 3, 32, 32)).sum().backward())
    assert not {"aten::batch_norm", "aten::relu_", "fastops::activation", "fastops::activate_in_place"} & called
    assert "FastopsConvChain" in called
    # A block's input has two gradients, which a batch norm adds as it reads them.
    with recorded_work() as calls:
        model(torch.randn(2, 3, 32, 32)).sum().backward()
    assert not calls["add"] and calls["max_pool_before_norm"] and calls["batch_norm_pair_backward"]


def test_a_block_with_more_layers_is_left_and_still_agrees():
    stock = make("timm/seresnet18", layers=(1, 1, 1, 1), channels=(8, 8, 16, 16)).double()
    model = copy.deepcopy(stock)
    assert fastops.patch(model).left["layer1.0"] == "its se lies between the layers to fuse"
    assert_agree(model, stock, torch.randn(4, 3, 32, 32, dtype=torch.float64))


@pytest.mark.parametrize("hooked", ["relu", "layer1.0", "layer1.1", "layer1.0.conv1", "layer1.0.bn2", "layer1.1.relu"])
def test_a_hook_added_later_still_runs(hooked):
    stock = small_resnet("BasicBlock")
    model, images = patched_copy(stock), torch.randn(4, 3, 32, 32)
    for each in (model, stock):
        each.get_submodule(hooked).register_forward_hook(lambda module, args, output: output.flip(0))
    assert_same(model(images), stock(images))


@pytest.mark.parametrize("activation", [nn.ReLU(True), nn.SiLU(), nn.GELU("tanh"), nn.ReLU6(), nn.Identity()], ids=repr)
def test_runs_in_a_sequential(activation, device):
    run = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=None), activation]
    tail = [nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4)]
    stock = nn.Sequential(nn.Sequential(*run), *tail).to(device, torch.float64)
    model, images = patched_copy(stock), torch.randn(2, 3, 9, 9, device=device, dtype=torch.float64)
    assert type(model) is nn.Sequential
    assert_agree(model, stock, images)
    assert_same(model[0][:2](images), stock[0][:2](images))


def copies_in(run):
    with recorded_work() as calls:
        run()
    return len(calls.get("cast", ()))


def test_a_contiguous_resnet_changes_its_layout_once(monkeypatch):
    layouts, original = [], conv_forward.run
    monkeypatch.setattr(conv_forward, "run", lambda x, *rest: layouts.append(x.stride(1)) or original(x, *rest))
    model = patched_copy(small_resnet())
    assert copies_in(lambda: model(torch.randn(2, 3, 32, 32))) == 2
    assert len(layouts) == 20 and set(layouts) == {1}


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape)


SEQUENCES = {
    "VGG": (lambda: [nn.Conv2d(1, 8, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3)], (2, 1, 12, 12)),
    "a view between": (lambda: [nn.Conv2d(3, 8, 3), nn.Tanh(), Viewing(), nn.Conv2d(8, 4, 3)], (2, 3, 7, 7)),
    "DCGAN": (lambda: [nn.ConvTranspose2d(5, 8, 4), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 3, 4, 2)], (3, 5, 1, 1)),
    "volumes": (lambda: [nn.Conv3d(2, 8, 2), nn.BatchNorm3d(8), nn.SiLU(), nn.Conv3d(8, 4, 2)], (2, 2, 4, 4, 4)),
    "group norm": (lambda: [nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 3)], (2, 3, 7, 7)),
    "one image": (lambda: [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 3)], (3, 7, 7)),
    "mixed weights": (
        lambda: [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 3).to(memory_format=torch.channels_last)],
        (2, 3, 7, 7),
    ),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequential_hides_its_change_of_layout(name, device):
    layers, shape = SEQUENCES[name]
    stock = nn.Sequential(*layers()).to(device)
    model, images = copy.deepcopy(stock), torch.randn(shape, device=device)
    assert fastops.patch(model).replaced[""] == "block"
    assert model(images).stride() == stock(images).stride()
    assert_agree(model.double(), stock.double(), images.double())


@pytest.mark.parametrize("hooked", ["maxpool", "layer1.1", "layer1.1.conv2", "layer2.0.downsample.0", "layer3"])
def test_a_hook_sees_contiguous_images(hooked):
    stock, seen = small_resnet("BasicBlock").double(), []
    model = patched_copy(stock)
    model.get_submodule(hooked).register_forward_hook(lambda _, args, output: seen.extend([*args, output]))
    assert_agree(model, stock, torch.randn(2, 3, 64, 64, dtype=torch.float64))
    assert seen and all(x.is_contiguous() for x in seen)


@pytest.mark.parametrize("act", ["silu", "relu6", None])
@pytest.mark.parametrize("name", ["BatchNormAct2d", "GroupNormAct"])
def test_timm_s_norms_with_activations(name, act, device):
    norm = getattr(pytest.importorskip("timm.layers"), name)(32, act_layer=act, apply_act=bool(act))
    stock = norm.to(device, torch.float64)
    stock.weight.data.normal_(), stock.bias.data.normal_()
    model, images = copy.deepcopy(stock), torch.randn(2, 32, 3, 4, device=device, dtype=torch.float64)
    assert fastops.patch(model, strict=True).replaced[""] == "norm"
    with falls_back():
        assert_agree(model, stock, images)
    with recorded_work() as calls:
        model(images)
    assert any("activat" in op for op in calls) == (act == "relu6")
    images = images.contiguous(memory_format=torch.channels_last)
    assert model(images).stride() == stock(images).stride()


def test_a_resnet_in_half_precision(gpu):
    """Each block alone, since a whole untrained ResNet makes noise of bfloat16's rounding."""
    stage = small_resnet().layer1.to("cuda", memory_format=torch.channels_last)
    images = torch.randn(8, 64, 14, 14, device="cuda").contiguous(memory_format=torch.channels_last)
    upstream = torch.randn(8, 256, 14, 14, device="cuda")

    def gradients(model, is_half):
        run = torch.autocast("cuda", torch.bfloat16, enabled=is_half)(lambda m: (m(images) * upstream).sum())
        return torch.cat([x.flatten() for name, x in results_of(model, run).items() if name != "loss"])

    exact = gradients(stage, False)
    assert (gradients(patched_copy(stage), True) - exact).norm() <= 3 * (gradients(stage, True) - exact).norm()
