import copy
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune

from benchmarks.cnn_twin import plain_twin
from fastops import functional as F
from fastops import nn
from fastops.models.resnet import Block, bottleneck_layers
from fastops.ops.image.conv_kernels import conv_forward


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


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize(
    ("width", "dtype"), [(8, torch.bfloat16), (6, torch.bfloat16), (8, torch.float32), (2, torch.float64)], ids=str
)
def test_one_node_equals_a_node_for_each_layer(backend, stride, used, width, dtype):
    """The node keeps only the signs of its result, unless a pixel is no multiple of 64 bytes."""
    block = Block(4 * width, bottleneck_layers(width, stride))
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
