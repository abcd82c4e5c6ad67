"""A bottleneck's last norm, folded into its convolution."""

import copy
import re
from unittest import mock

import pytest
import torch

from benchmarks.cnn_twin import plain_twin
from fastops import nn
from fastops.models.resnet import Block, Stage, bottleneck_layers
from fastops.ops.core.paths import SM90, best_path
from fastops.ops.image.folding_kernels import fold_norm, rectified_conv, rectified_gradient
from fastops.ops.layers import folded_norm
from tests.backend import running
from tests.ops.comparison import LAYOUTS, saved_in
from tests.tolerance import FORWARD_FACTOR, GRADIENT_FACTOR, assert_as_accurate


@pytest.fixture
def folds(monkeypatch):
    """Counts the norms that are folded, as they now are at any size."""
    if torch.cuda.is_available() and best_path(torch.device("cuda")) != SM90:
        pytest.skip("only Hopper folds")
    monkeypatch.setattr(folded_norm, "FEWEST_BYTES", 0)
    with mock.patch.object(fold_norm, "run", wraps=fold_norm.run) as run:
        yield run


def images(batch, channels, height, width):
    return torch.randn(batch, height, width, channels).permute(0, 3, 1, 2)


def with_random_norms(module):
    for parameter in module.parameters():
        if parameter.dim() == 1:
            torch.nn.init.normal_(parameter)
    return module.to(memory_format=torch.channels_last)


def end_of_a_block(inputs, outputs, shortcut_inputs=None):
    block = Block(shortcut_inputs or outputs, [(outputs, 1, 1)])
    block.conv1 = nn.Conv2d(inputs, outputs, 1, bias=False)
    return with_random_norms(block)


def by_pytorch(block, x, residual, passed):
    """`passed` stands in for ReLU. Where rounding moves a value across zero, its gradient says nothing."""
    norms = [each for each in block.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    convs = [each for each in block.modules() if isinstance(each, torch.nn.Conv2d)]
    sides = [x, residual]
    for side, (conv, norm) in enumerate(zip(convs, norms, strict=True)):
        z = torch.nn.functional.conv2d(sides[side], conv.weight.to(x.dtype))
        sides[side] = torch.nn.BatchNorm2d.forward(norm, z)
    return (sides[0] + sides[1]).relu(), (sides[0] + sides[1]) * passed


def assert_as_accurate_as_pytorch(block, x, residual):
    grads = torch.randn(2, len(x), block.out_channels, *x.shape[2:], device=x.device).add_(0.5).to(x)
    exact, peer = copy.deepcopy(block).double(), copy.deepcopy(block)
    inputs = [x.requires_grad_(), residual.requires_grad_()]
    with torch.autocast(x.device.type, torch.bfloat16):
        aliases = block(tuple(inputs), forked=True)
    results = [[aliases[0], *block.buffers(), *torch.autograd.grad(aliases, [*inputs, *block.parameters()], [*grads])]]
    for model, dtype in ((peer, x.dtype), (exact, torch.float64)):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        y, masked = by_pytorch(model, *leaves, aliases[0] > 0)
        found = torch.autograd.grad(masked, [*leaves, *model.parameters()], grads[0].to(dtype) + grads[1])
        results.append([y, *model.buffers(), *found])
    for index, (ours, theirs, truth) in enumerate(zip(*results, strict=True)):
        assert ours.dtype == theirs.dtype
        if ours.is_floating_point():
            assert_as_accurate(ours, theirs, truth, GRADIENT_FACTOR if index else FORWARD_FACTOR, f"result {index}")
        else:
            assert ours == truth


@pytest.mark.parametrize(
    ("inputs", "outputs", "shortcut_inputs", "batch"),
    [(8, 32, None, 1), (64, 256, None, 3), (40, 96, 24, 5), (136, 288, None, 2), (64, 256, 64, 2), (256, 544, None, 1)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16"])
def test_is_as_accurate_as_pytorch(backend, folds, inputs, outputs, shortcut_inputs, batch, dtype):
    block = end_of_a_block(inputs, outputs, shortcut_inputs).to(backend.device, dtype)
    x, residual = images(batch, inputs, 9, 7).relu(), images(batch, shortcut_inputs or outputs, 9, 7)
    assert_as_accurate_as_pytorch(block, *[each.to(backend.device, torch.bfloat16) for each in (x, residual)])
    assert folds.call_count == 1 + bool(shortcut_inputs)


def test_a_norm_without_parameters(backend, folds):
    block = end_of_a_block(8, 32, 8)
    block.bn1 = nn.BatchNorm2d(32, affine=False)
    x, residual = [images(3, 8, 9, 7).to(backend.device, torch.bfloat16) for _ in range(2)]
    assert_as_accurate_as_pytorch(block.to(backend.device), x, residual)
    assert folds.call_count == 2


@pytest.mark.parametrize(("pixels", "inputs"), [(2, 8), (700, 64), (9000, 72), (130, 264), (65, 512)])
def test_the_statistics_keep_their_digits(backend, folds, pixels, inputs):
    x = images(1, inputs, pixels, 1).add(1).to(backend.device, torch.bfloat16)
    weight = torch.randn(64, inputs, 1, 1, device=backend.device) * inputs**-0.5
    _, _, means, moments, covariances = fold_norm(x, weight, None, 1e-5, None, None)
    rows = x.double().flatten(2)[0]
    z = weight.double().flatten(1) @ rows
    exact = rows.mean(1), z.mean(1), z.var(1, correction=0), torch.cat([z, rows]).cov(correction=0)[:64, 64:]
    ours = means, moments[0, 1], moments[0, 2] / moments[0, 0], covariances
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=2e-5, check_dtype=False)


@pytest.mark.parametrize("mean", [0.5, 8, 50])
@pytest.mark.parametrize(("inputs", "batch"), [(64, 256), (256, 32)])
def test_long_sums_under_a_large_mean(gpu, folds, mean, inputs, batch):
    """The covariance is a difference of sums, and tensor cores round each addition toward zero."""
    x = images(batch, inputs, 56, 56).cuda().add_(mean).bfloat16()
    x[:, 0], x[:, 1] = 0, mean
    residual = torch.randn(batch, 56, 56, 4 * inputs, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2)
    assert_as_accurate_as_pytorch(end_of_a_block(inputs, 4 * inputs).cuda(), x, residual)
    assert folds.call_count == 1


def two_blocks(device, dtype):
    stage = Stage(Block(16, bottleneck_layers(8, 1)), Block(32, bottleneck_layers(8, 1)))
    return with_random_norms(stage).to(device, dtype)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "frozen", ["", "^0", "conv|bn", "downsample", r"^(?!0.downsample.1.bias)", r"^(?!1.bn3.weight)", r"^(?!0.conv3)"]
)
def test_the_mathematics_are_those_of_the_layers(folds, monkeypatch, frozen):
    stage = two_blocks("cpu", torch.float64)
    stage[1].bn3.momentum = None
    for name, parameter in stage.named_parameters():
        parameter.requires_grad_(not (frozen and re.search(frozen, name)))
    x = images(3, 16, 4, 5).double().requires_grad_(not frozen)

    def run(model):
        y, trained = model(x), [each for each in (x, *model.parameters()) if each.requires_grad]
        grads = torch.autograd.grad(y, trained, y.detach().cos(), retain_graph=True)
        again = torch.autograd.grad(y.sin().sum(), trained, create_graph=True)
        return y, grads, torch.autograd.grad(sum(each.square().sum() for each in again), trained), [*model.buffers()]

    expected = run(copy.deepcopy(stage))
    assert folds.call_count == 0
    monkeypatch.setattr(folded_norm, "DTYPES", (torch.float64,))
    torch.testing.assert_close(run(stage), expected)
    assert folds.call_count >= 3


def call_every_op(device):
    """With a shortcut, and with a plain residual."""
    with mock.patch.object(folded_norm, "FEWEST_BYTES", 0):
        return results(two_blocks(device, torch.bfloat16), images(3, 16, 9, 7).to(device, torch.bfloat16))


def results(model, x):
    y = model(x.requires_grad_())
    return y, *torch.autograd.grad(y, [x, *model.parameters()], y.detach().cos())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_saved_tensors_may_come_back_in_any_layout(backend, folds, layout):
    block = end_of_a_block(8, 32, 8).to(backend.device, torch.bfloat16)
    x = images(2, 8, 3, 5).to(backend.device, torch.bfloat16)
    expected = results(block, x)
    with saved_in(layout):
        torch.testing.assert_close(results(block, x), expected, rtol=0.02, atol=0.02)
    assert folds.call_count == 4


def test_the_result_may_be_changed_in_place(device, folds):
    block, x = end_of_a_block(8, 32, 8).to(device, torch.bfloat16), images(2, 8, 3, 5).to(device, torch.bfloat16)
    (expected,) = torch.autograd.grad(2 * block(x.requires_grad_()).sum(), x)
    assert torch.equal(*torch.autograd.grad(block(x).mul_(2).sum(), x), expected)
    assert folds.call_count == 4


def test_gradients_may_be_batched(device, folds):
    block, x = end_of_a_block(8, 32, 8).to(device, torch.bfloat16), images(2, 8, 3, 5).to(device, torch.bfloat16)
    y, leaves = block(x.requires_grad_()), [x, *block.parameters()]
    grads = torch.randn(3, *y.shape).to(y)
    singly = [torch.autograd.grad(y, leaves, grad, retain_graph=True) for grad in grads]
    together = torch.autograd.grad(y, leaves, grads, is_grads_batched=True)
    torch.testing.assert_close(together, [*map(torch.stack, zip(*singly, strict=True))], rtol=0.02, atol=0.02)


def test_nan_passes_and_relu_stops_an_infinite_gradient(backend, folds):
    x = torch.tensor([torch.nan, -1, 1]).view(3, 1, 1, 1).expand(3, 32, 1, 1).to(backend.device, torch.bfloat16)
    y, signs = rectified_conv(x, x.new_zeros(32, 32), torch.zeros(32, device=backend.device), x, None)
    assert y[0].isnan().all() and y[1:, 0].flatten().tolist() == [0, 1]
    passed = rectified_gradient(torch.full_like(y, torch.inf), None, signs)
    assert passed[:, 5].flatten().tolist() == [torch.inf, 0, torch.inf]


@pytest.mark.parametrize(
    "change",
    [
        lambda unit: unit.eval(),
        lambda unit: unit.half(),
        lambda unit: setattr(unit, "activation", "silu"),
        lambda unit: setattr(unit[0], "bias", torch.nn.Parameter(torch.randn(32).bfloat16())),
        lambda unit: unit.__setitem__(0, nn.Conv2d(8, 32, 1, groups=2, bias=False).bfloat16()),
        lambda unit: unit.__setitem__(0, nn.Conv2d(8, 32, 1, stride=2, bias=False).bfloat16()),
        lambda unit: unit.__setitem__(0, nn.Conv2d(8, 32, 1, padding=1, bias=False).bfloat16()),
    ],
    ids=["evaluating", "float16", "SiLU", "a bias", "groups", "a stride", "padding"],
)
@pytest.mark.cpu
def test_other_layers_are_not_folded(folds, change):
    unit = nn.ConvBatchNorm2d(8, 32, 1).bfloat16()
    x = images(2, 8, 4, 4).bfloat16()
    unit(x, residual=unit(x))
    assert folds.call_count == 1
    change(unit)
    x = x.to(unit[0].weight)
    unit(x, residual=plain_twin(unit[0])(x))
    assert folds.call_count == 1


@pytest.mark.cpu
def test_a_residual_of_another_shape_changes_nothing(folds):
    block = end_of_a_block(8, 32, 8).bfloat16()
    before = copy.deepcopy(block.state_dict())
    with pytest.raises(ValueError, match="the shape of residual"):
        block((images(2, 8, 4, 3).bfloat16(), images(2, 8, 3, 4).bfloat16()))
    torch.testing.assert_close(block.state_dict(), before, rtol=0, atol=0)


def by_inductor(model, **settings):
    return running.compiled(model, None, **settings)


@pytest.mark.cpu
@pytest.mark.parametrize("how", [running.compiled, running.traced, pytest.param(by_inductor, marks=pytest.mark.slow)])
def test_the_backend_folds_too(monkeypatch, how):
    monkeypatch.setattr(folded_norm, "FEWEST_BYTES", 0)
    monkeypatch.setattr(folded_norm, "DTYPES", (torch.float64,))
    stage = plain_twin(two_blocks("cpu", torch.float64))
    twin, x = copy.deepcopy(stage), images(4, 16, 6, 5).double()
    with mock.patch.object(fold_norm, "body", wraps=fold_norm.body) as body:
        ours = results(how(stage, fullgraph=True), x)
    torch.testing.assert_close((ours, [*stage.buffers()]), (results(twin, x), [*twin.buffers()]))
    assert body.call_count == 3
