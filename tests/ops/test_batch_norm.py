"""What the case table cannot say about batch norm: its state, given moments, forks, and hard values."""

import copy
import random

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F
from fastops import nn
from fastops.ops.core.layer import Node, Parameters
from fastops.ops.image.batch_norm_kernels import batch_statistics
from fastops.ops.layers import batch_norm as layer
from tests.cases.batch_norm import ACTIVATIONS, ChannelsLast, reference, sample
from tests.cases.spec import Random
from tests.ops.comparison import DTYPES, assert_matches_reference, dtype_name, every_other, leaves, to_double
from tests.tolerance import GRADIENT_FACTOR, assert_as_accurate

FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("seed", range(40))
def test_sweep(kernels, seed):
    draw = random.Random(seed)
    sides = [draw.randint(1, 9) for _ in range(draw.randint(0, 3))]
    arguments = sample(
        draw.randint(4, 9),
        draw.choice([1, 3, 8, 20, 64, 144, 264][: 7 - len(sides)]),
        *sides,
        order=draw.choice([Random, ChannelsLast]),
        activation=draw.choice([None, "relu", *ACTIVATIONS]),
        **{option: draw.random() < 0.6 for option in ("training", "affine", "wide", "adds")},
    )
    tensors, call = arguments.make(DTYPES[seed % 4], kernels.device)
    assert_matches_reference(lambda *xs: call(F.batch_norm, *xs), lambda *xs: call(reference, *xs), tensors)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"momentum": 0.7, "affine": False}, {"track_running_stats": False}]
)
def test_module_keeps_its_state_as_torch_does(backend, options, memory_format):
    ours, stock = (module.BatchNorm2d(24, **options).to(backend.device) for module in (nn, torch.nn))
    for step, batch in enumerate([3, 0, 2, 4, 1]):
        x = (torch.randn(batch, 24, 3, 5, device=backend.device) * 3 + step).contiguous(memory_format=memory_format)
        y, expected = (module.train(step != 3)(x) for module in (ours, stock))
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
        assert batch == 0 or y.is_contiguous(memory_format=memory_format)


def test_a_module_that_stops_tracking_keeps_its_state(device):
    norm = nn.BatchNorm1d(3).to(device)
    before = copy.deepcopy(norm.state_dict())
    norm.track_running_stats = False
    norm(torch.randn(5, 3, device=device))
    torch.testing.assert_close(norm.state_dict(), before)


def test_a_refused_call_changes_no_state(device):
    norm = nn.BatchNorm1d(3).to(device)
    before = copy.deepcopy(norm.state_dict())
    with pytest.raises(ValueError, match="activation is 'swish'"):
        norm(torch.randn(5, 3, device=device), activation="swish")
    torch.testing.assert_close(norm.state_dict(), before)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_strided_running_statistics_of_any_dtype(backend, dtype):
    x, running = (
        torch.randn(6, 5, 4, device=backend.device, dtype=dtype),
        torch.rand(2, 5, device=backend.device).to(dtype),
    )
    ours, exact = [every_other(row) for row in running], running.double().clone()
    F.batch_norm(x, *ours, training=True, momentum=0.25)
    T.batch_norm(x.double(), *exact, training=True, momentum=0.25)
    torch.testing.assert_close(torch.stack(ours), exact.to(dtype))


def test_state_advances_under_compile_and_export(device):
    torch.compiler.reset()
    eager, compiled, exported = (nn.BatchNorm2d(4, momentum=None).to(device) for _ in range(3))
    batches = torch.randn(2, 3, 4, 2, 2, device=device)
    variants = [
        torch.compile(compiled, fullgraph=True, dynamic=True, backend="aot_eager"),
        exported := torch.export.export(exported, (batches[0],), strict=True).module(),
    ]
    for x in batches:
        expected = eager(x)
        torch.testing.assert_close([variant(x) for variant in variants], [expected] * 2)
    torch.testing.assert_close([compiled.state_dict(), exported.state_dict()], [eager.state_dict()] * 2)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_variance_survives_a_large_mean_and_an_outlier(backend, memory_format):
    x = 1e4 + torch.randn(8, 4, 24, 24, device=backend.device)
    x[0, 1, 0, 0] = 0
    _, variance = batch_statistics(x.contiguous(memory_format=memory_format), None, None, None, None, 0.1)
    torch.testing.assert_close(variance, x.double().var((0, 2, 3), correction=0).float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_a_constant_channel_gives_its_bias(backend, memory_format):
    x = torch.full((5, 8, 7, 7), 3.0, device=backend.device).contiguous(memory_format=memory_format)
    bias = torch.randn(8, device=backend.device)
    assert torch.equal(F.batch_norm(x, None, None, None, bias, True), bias[:, None, None].expand_as(x))


@pytest.mark.parametrize("parts", [1, 32, 700])
def test_given_moments_replace_the_pass_over_the_input(kernels, parts):
    values = torch.randn(900, 11, dtype=torch.float64, device=kernels.device) + 5
    pieces = values.tensor_split(sorted(random.Random(0).choices(range(901), k=parts - 1)))
    moments = torch.stack(
        [torch.stack([torch.full_like(values[0], len(p)), p.mean(0), (p - p.mean(0)).square().sum(0)]) for p in pieces]
    )
    statistics = batch_statistics(torch.zeros_like(values), moments, None, None, None, 0.1)
    torch.testing.assert_close(statistics, (values.mean(0), values.var(0, correction=0)))


@pytest.mark.parametrize("input_format", FORMATS)
@pytest.mark.parametrize("other_format", FORMATS)
@pytest.mark.parametrize("training", [False, True])
def test_operands_may_differ_in_format(backend, input_format, other_format, training):
    tensors, call = sample(2, 16, 5, 5, training=training, adds=True, activation="relu").make(
        torch.half, backend.device
    )
    tensors[0], tensors[-1] = (
        x.detach().contiguous(memory_format=memory_format).requires_grad_()
        for x, memory_format in ((tensors[0], input_format), (tensors[-1], other_format))
    )
    assert_matches_reference(
        lambda *xs: call(F.batch_norm, *xs),
        lambda *xs: call(reference, *xs),
        tensors,
        lay_out_upstream=lambda grad: grad.contiguous(memory_format=other_format),
    )


@pytest.mark.parametrize("of_input", FORMATS)
@pytest.mark.parametrize("of_upstream", FORMATS)
def test_the_format_does_not_change_half_precision_inference(backend, of_input, of_upstream):
    tensors, call = sample(2, 16, 5, 5, order=Random, training=False).make(torch.half, backend.device)
    x, grad = tensors[0], torch.randn_like(tensors[0])

    def results(x, grad):
        y = call(F.batch_norm, x, *tensors[1:])
        return y, *torch.autograd.grad(y, (x, *tensors[3:]), grad)

    moved = x.detach().contiguous(memory_format=of_input).requires_grad_(), grad.contiguous(memory_format=of_upstream)
    torch.testing.assert_close(results(*moved), results(x, grad))


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("used", [slice(None), slice(1), slice(1, None)], ids=["both", "first", "second"])
def test_a_fork_adds_its_gradients(backend, activation, adds, used):
    def forward(*arguments):
        y, saved = layer.forward(*arguments)
        return (y, y.detach()), saved

    def ours(x, weight, bias, residual=None):
        options = layer.Options(*batch_statistics(x.detach(), *[None] * 4, 0.1), 1e-5, activation or "none", True)
        return Node("forked", forward, layer.backward)(x, residual, Parameters(weight, bias), options)[used]

    def plain(x, weight, bias, residual=None):
        return ((reference(x, None, None, weight, bias, True, residual=residual, activation=activation),) * 2)[used]

    assert_matches_reference(ours, plain, sample(3, 16, 4, 5, adds=adds).make(torch.bfloat16, backend.device)[0])


def test_the_output_takes_a_shortcut_in_place(backend):
    def with_shortcut(ops):
        return lambda x, weight, bias: ops.batch_norm(x, None, None, weight, bias, True).add_(x).relu_()

    assert_matches_reference(
        with_shortcut(F), with_shortcut(T), sample(3, 8, 4, 5).make(torch.float64, backend.device)[0]
    )


def test_relu_passes_nan_and_stops_an_infinite_gradient(backend):
    x = torch.tensor([[-1.0, 2.0, torch.nan, 0.0]], device=backend.device, requires_grad=True)
    y = F.batch_norm(x, x.new_zeros(4), x.new_ones(4), eps=0.0, activation="relu")
    torch.testing.assert_close(y, x.relu(), equal_nan=True)
    (grad,) = torch.autograd.grad(y, x, x.new_tensor([[torch.inf, 3, 1, torch.nan]]))
    torch.testing.assert_close(grad, x.new_tensor([[0, 3, 1, 0]]))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("shape", [(64, 64, 56, 56), (256, 2048, 7, 7)])
def test_relu_at_the_sizes_of_resnet(gpu, shape, adds):
    """Among so many elements, some lie within a rounding error of the kink. Those get no gradient."""
    tensors, call = sample(*shape, wide=True, adds=adds).make(torch.bfloat16, "cuda")
    exact_in = leaves(tensors, to_double)
    upstream = torch.randn_like(tensors[0]) * (call(reference, *exact_in).abs() > 1e-4)
    results = []
    for op, inputs in ((F.batch_norm, tensors), (reference, tensors), (reference, exact_in)):
        y = call(lambda *args, op=op, **kwargs: op(*args, **kwargs, activation="relu"), *inputs)
        results.append([y, *torch.autograd.grad(y, inputs, upstream.to(y.dtype))])
    for mine, theirs, truth in zip(*results, strict=True):
        assert_as_accurate(mine, theirs, truth, GRADIENT_FACTOR)
