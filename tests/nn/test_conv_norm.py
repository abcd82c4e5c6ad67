import copy
import re
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune

from benchmarks.cnn_twin import plain_twin
from fastops import functional as F
from fastops import nn
from fastops.models.resnet import Block, bottleneck_layers
from fastops.nn.conv_norm import conv_norm_pool
from fastops.nn.fusable import parameters_of
from fastops.ops.core.layer import Wanted
from fastops.ops.image.batch_norm_kernels import batch_norm_pair_backward, batch_norm_pair_forward, batch_statistics
from fastops.ops.image.conv_kernels import conv_forward
from fastops.ops.layers import batch_norm, pooled_batch_norm
from fastops.ops.layers.pooled_batch_norm import Pool


def results(model, x):
    y = model(x)
    return y, torch.autograd.grad(y, [x, *model.parameters()], y.detach().cos()), list(model.buffers())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"stride": 2, "activation": None}, {"groups": 8, "dilation": 2}])
def test_equals_the_layers_in_turn(backend, options, training):
    block = nn.ConvBatchNorm2d(8, 8, 3, **options).to(backend.device, torch.float64)
    twin = plain_twin(block)
    x = torch.randn(3, 8, 6, 5, dtype=torch.float64, device=backend.device, requires_grad=True)
    torch.testing.assert_close(results(block.train(training), x), results(twin.train(training), x))


@pytest.mark.parametrize(("kernel_size", "dilation"), [((3, 3), 1), ((1, 5), 2), (3, (2, 1)), ([5, 3], [1, 2])])
def test_the_default_padding_keeps_the_size_for_pairs_too(kernel_size, dilation):
    block = nn.ConvBatchNorm2d(2, 4, kernel_size, dilation=dilation)
    assert block(torch.randn(2, 2, 6, 7)).shape == (2, 4, 6, 7)


@pytest.mark.parametrize("with_gradients", [True, False])
def test_takes_its_statistics_from_the_convolution(kernels, monkeypatch, with_gradients):
    def with_shifted_means(*arguments, original=conv_forward.run):
        y, cast_weight, moments = original(*arguments)
        moments[:, 1] += 1
        return y, cast_weight, moments

    block, x = (
        nn.ConvBatchNorm2d(3, 8, 3, activation=None).to(kernels.device),
        torch.randn(2, 3, 5, 5, device=kernels.device),
    )
    shifted = copy.deepcopy(block)
    block(x)
    monkeypatch.setattr(conv_forward, "run", with_shifted_means)
    with torch.set_grad_enabled(with_gradients):
        shifted(x)
    torch.testing.assert_close(shifted[1].running_mean, block[1].running_mean + 0.1)


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize(
    ("width", "dtype"), [(8, torch.bfloat16), (6, torch.bfloat16), (8, torch.float32), (2, torch.float64)], ids=str
)
def test_one_node_equals_a_node_for_each_layer(backend, used, width, dtype):
    """The node keeps only the signs of its result, unless a pixel is no multiple of 64 bytes."""
    block = Block(4 * width, bottleneck_layers(width, 1))
    block.to(backend.device, torch.promote_types(dtype, torch.float32), memory_format=torch.channels_last)
    layered = copy.deepcopy(block)
    x = torch.randn(3, 4 * width, 6, 5).to(block.conv1.weight).requires_grad_()

    def run(model):
        with torch.autocast(backend.device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            pair = model(F.cast(x, dtype), forked=True)
        outputs = [pair[index] for index in used]
        grads = torch.autograd.grad(outputs, [x, *model.parameters()], [y.detach().cos() for y in outputs])
        return pair[0].grad_fn.name(), (outputs, grads, list(model.buffers()))

    node, whole = run(block)
    with mock.patch("fastops.nn.conv_norm._as_links", return_value=None):
        other_node, in_parts = run(layered)
    assert "ConvChain" in node and "ConvChain" not in other_node
    torch.testing.assert_close(whole, in_parts, rtol=0, atol=0)


def projecting_block(device, dtype, width=8, channels_last=True):
    block = Block(3 * width, bottleneck_layers(width, 2))
    for parameter in block.parameters():
        if parameter.dim() == 1:
            torch.nn.init.normal_(parameter)
    return block.to(device, dtype, memory_format=torch.channels_last if channels_last else torch.contiguous_format)


@pytest.mark.parametrize(
    "frozen",
    ["", "^conv|^bn", "^downsample", r"^(?!downsample.1.bias)", r"^(?!bn3.weight)", r"^(?!downsample.0)"],
)
@pytest.mark.parametrize("evaluating", [None, "bn3", "downsample"])
def test_a_shortcuts_norm_joins_the_last(backend, frozen, evaluating):
    block = projecting_block(backend.device, torch.float64, width=2)
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(not (frozen and re.search(frozen, name)))
    if evaluating:
        block.get_submodule(evaluating).eval()
    twin = copy.deepcopy(block)
    x = torch.randn(3, 6, 6, 5).to(block.conv1.weight).requires_grad_(not frozen)

    def run(model):
        y, trained = model(x), [each for each in (x, *model.parameters()) if each.requires_grad]
        grads = torch.autograd.grad(y, trained, y.detach().cos(), retain_graph=True)
        again = torch.autograd.grad(y.sin().sum(), trained, create_graph=True)
        return y, grads, torch.autograd.grad(sum(each.square().sum() for each in again), trained), [*model.buffers()]

    with mock.patch.object(batch_norm_pair_forward, "run", wraps=batch_norm_pair_forward.run) as pair:
        fused = run(block)
        with mock.patch("fastops.nn.conv_norm._as_links", return_value=None):
            torch.testing.assert_close(fused, run(twin))
    assert pair.call_count == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("shape", [(5, 64, 9, 16), (3, 13, 7, 5), (0, 8, 2, 2)], ids=str)
@pytest.mark.parametrize("is_forked", [True, False])
def test_a_pair_of_norms_rounds_once(kernels, dtype, channels_last, shape, is_forked):
    def images():
        x = torch.randn(shape).add(3).to(kernels.device, dtype)
        return x.contiguous(memory_format=torch.channels_last) if channels_last else x

    norms = []
    for x in (images(), images()):
        statistics = batch_statistics(x, None, None, None, None, 0.1)
        norms += [x, *torch.randn(2, shape[1], device=kernels.device), *statistics, 1e-3, True]
    grads, wanted = (images(), images() if is_forked else None), (True, torch.float32, torch.float32) * 2
    ours = batch_norm_pair_forward(*norms), *batch_norm_pair_backward(*grads, *norms, *wanted)

    leaves = [each.double().requires_grad_() for each in (*norms[:3], *norms[7:10])]
    y = sum(
        torch.nn.functional.batch_norm(x, None, None, *affine, True, eps=1e-3)
        for x, *affine in (leaves[:3], leaves[3:])
    ).relu()
    exact = y, *torch.autograd.grad(y, leaves, sum(each.double() for each in grads if each is not None))
    for mine, right in zip(ours, exact, strict=True):
        assert (mine - right).norm() <= max(torch.finfo(mine.dtype).eps, 2e-6) * right.norm()


POOLS = [(3, 2, 1), (2,), ((3, 2), (1, 3), (1, 0), 1, False, True), (5, 1, 2)]


def pooled_unit(device, dtype, pool, channels=8):
    """With weights of each sign, since a negative one makes the least value win, and zero the first."""
    unit = torch.nn.Sequential(
        nn.Conv2d(3, channels, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(*pool)
    )
    unit[1].weight.data.normal_()[0] = 0
    unit[1].bias.data.normal_()[0] = 1
    return unit.to(device, dtype)


def pooled_images(like, batch=5):
    return torch.randn(batch, 9, 11, 3).to(like).permute(0, 3, 1, 2).requires_grad_()


@pytest.mark.parametrize("pool", POOLS, ids=str)
@pytest.mark.parametrize("channels", [8, 3])
@pytest.mark.parametrize("variant", ["training", "evaluating", "frozen norm", "frozen input", "not affine"])
def test_a_max_pool_runs_before_the_norm(backend, pool, channels, variant):
    unit = pooled_unit(backend.device, torch.float64, pool, channels).train(variant != "evaluating")
    x = pooled_images(unit[0].weight)
    if variant == "not affine":
        unit[1].weight = unit[1].bias = None
    for frozen in {"frozen norm": [unit[1]], "frozen input": [x, unit[0]]}.get(variant, []):
        frozen.requires_grad_(False)
    twin = plain_twin(unit)

    def run(model, y):
        trained = [each for each in (x, *model.parameters()) if each.requires_grad]
        grads = torch.autograd.grad(y, trained, y.detach().cos(), retain_graph=True)
        again = torch.autograd.grad(y.sin().sum(), trained, create_graph=True)
        return y, grads, torch.autograd.grad(sum(each.square().sum() for each in again), trained), [*model.buffers()]

    first, second = conv_norm_pool(unit[0], unit[1], unit[3], x, forked=True)
    torch.testing.assert_close(run(unit, first + 2 * second), run(twin, 3 * twin(x)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [16, 5])
def test_a_pool_before_the_norm_is_as_accurate_as_after(kernels, dtype, channels):
    unit = pooled_unit(kernels.device, dtype, POOLS[0], channels)
    x = pooled_images(unit[0].weight).detach()
    z = unit[0](x).detach()
    twin, stock = plain_twin(unit)[1:].double(), plain_twin(unit)[1:]

    def run(norm, pooled, z):
        y = pooled(z.requires_grad_())
        return y, *torch.autograd.grad(y, [z, *norm.parameters()], torch.ones_like(y).cumsum(3))

    exact, theirs = run(twin[0], twin, z.double()), run(stock[0], stock, z.clone())
    options = batch_norm.Options(*batch_statistics(z, None, None, None, None, 0.1), unit[1].eps, "relu", True)
    with torch.no_grad():
        y, saved = pooled_batch_norm.forward(z, parameters_of(unit[1]), options, Pool(3, 2, 1, 1, False), Wanted(dtype))
        grad_z, _, weights = pooled_batch_norm.backward(saved, torch.ones_like(y).cumsum(3))
    for mine, other, right in zip((y, grad_z, *weights), theirs, exact, strict=True):
        assert mine.dtype == dtype
        assert (mine - right).norm() <= 2 * (other - right).norm() + torch.finfo(dtype).eps * right.norm()


@pytest.mark.parametrize("pool", [(3, 1, 1, 2), (17, 1, 8), (2, None, 0, 1, True)], ids=["dilated", "wide", "indices"])
def test_other_pools_run_after_the_norm(pool):
    conv, norm, _, pool = pooled_unit("cpu", torch.float32, pool)
    assert conv_norm_pool(conv, norm, pool, pooled_images(conv.weight)) is None
    assert norm.num_batches_tracked == 0


def test_a_shortcut_with_a_hook_is_called(device):
    block, seen = projecting_block(device, torch.float32), []
    x = torch.randn(2, 24, 4, 4, device=device)
    expected = block(x)
    for module in (block.downsample, *block.downsample):
        with module.register_forward_hook(lambda module, *_: seen.append(module)):
            torch.testing.assert_close(block(x), expected)
    assert seen == [block.downsample, *block.downsample]


@pytest.mark.parametrize(
    ("x", "residual", "message"),
    [
        (torch.ones(2, 5, 3, 3), None, "conv2d: the shape of weight"),
        (torch.ones(1, 4, 1, 1), None, "more than one value for each channel"),
        (torch.ones(2, 4, 3, 3), torch.ones(2, 4, 3, 2), "the shape of residual"),
    ],
)
def test_bad_input_leaves_the_statistics_alone(x, residual, message):
    block = nn.ConvBatchNorm2d(4, 4, 1)
    before = copy.deepcopy(block.state_dict())
    with pytest.raises(ValueError, match=message):
        block(x, residual=residual)
    torch.testing.assert_close(block.state_dict(), before, rtol=0, atol=0)


def test_a_replaced_or_hooked_layer_is_called(device):
    block, x = nn.ConvBatchNorm2d(4, 4, 1).to(device), torch.randn(2, 4, 3, 3, device=device)
    prune.l1_unstructured(block[0], "weight", 0.5)
    block[0].weight_orig.data.mul_(-2)  # Only the hook brings this into `weight`.
    torch.testing.assert_close(block(x, residual=x), (block[1](block[0](x)) + x).relu())
    block[1] = torch.nn.GroupNorm(2, 4, device=device)
    torch.testing.assert_close(block(x, residual=x), (block[1](block[0](x)) + x).relu())


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="activation is 'swish'"):
        nn.ConvBatchNorm2d(3, 8, 3, activation="swish")
