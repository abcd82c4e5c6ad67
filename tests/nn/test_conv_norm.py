import copy

import pytest
import torch
from torch.nn.utils import prune

from benchmarks.cnn_twin import plain_twin
from fastops import nn
from fastops.nn import conv_norm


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


def test_takes_its_statistics_from_the_convolution(kernels, monkeypatch):
    def with_shifted_means(*arguments, original=conv_norm.conv2d_with_moments):
        y, moments = original(*arguments)
        moments[:, 1] += 1
        return y, moments

    block, x = (
        nn.ConvBatchNorm2d(3, 8, 3, activation=None).to(kernels.device),
        torch.randn(2, 3, 5, 5, device=kernels.device),
    )
    shifted = copy.deepcopy(block)
    block(x)
    monkeypatch.setattr(conv_norm, "conv2d_with_moments", with_shifted_means)
    shifted(x)
    torch.testing.assert_close(shifted[1].running_mean, block[1].running_mean + 0.1)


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
