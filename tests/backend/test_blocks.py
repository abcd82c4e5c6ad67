"""Layers that are joined into blocks: a CNN's, and without Inductor a transformer's."""

import itertools

import pytest
import torch
import torch.nn.functional as T

import fastops
from fastops.backend.rewrites import batch_norm
from tests.backend.running import EAGER, calls_of, check, compiled, normal, observe, rewrites, traced

WIDTH, HEADS = 32, 2
LAYERS = ("query", "key", "value", "out", "up", "down", "first norm", "second norm")
EXPECTED = {"pre_norm": 2, "post_norm": 4}
either = pytest.mark.parametrize("order", EXPECTED)


def transformer(order, rates=(0, 0), bias=None, rotates=False):
    """Two layers, which share their parameters."""

    def attend(x, layers):
        q, k, v = [T.linear(x, *layer).unflatten(2, (HEADS, -1)).transpose(1, 2) for layer in layers[:3]]
        if rotates:
            angles = torch.arange(x.shape[1], device=x.device)[:, None] / torch.arange(1, 9, device=x.device).to(
                q.dtype
            )
            cos, sin = angles.cos(), angles.sin()
            halves = [each.chunk(2, -1) for each in (q, k)]
            q, k = [torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves]
        mixed = T.scaled_dot_product_attention(q, k, v, bias)
        return T.dropout(T.linear(mixed.transpose(1, 2).flatten(2), *layers[3]), rates[0])

    def feed(x, layers):
        return T.dropout(T.linear(T.gelu(T.linear(x, *layers[4])), *layers[5]), rates[1])

    def run(x, *parameters):
        layers = list(zip(parameters[::2], parameters[1::2], strict=True))
        for branch, norm in 2 * [(attend, layers[6]), (feed, layers[7])]:
            if order == "pre_norm":
                x = x + branch(T.layer_norm(x, (WIDTH,), *norm), layers)
            else:
                x = T.layer_norm(x + branch(x, layers), (WIDTH,), *norm)
        return T.layer_norm(x, (WIDTH,))

    return run


def inputs(device="cpu", dtype=torch.float64, trained=("input", *LAYERS)):
    torch.manual_seed(0)
    tensors = [normal(3, 5, WIDTH, dtype=dtype, device=device, grad="input" in trained)]
    for name, shape in itertools.product(LAYERS, [(WIDTH, WIDTH), (WIDTH,)]):
        values = torch.randn(shape[: 1 if "norm" in name else 2], dtype=dtype, device=device)
        tensors.append((values if "norm" in name else values * WIDTH**-0.5).requires_grad_(name in trained))
    return tensors


@pytest.mark.cpu
@either
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rotates", [False, True])
def test_every_layer_is_a_block(order, dynamic, rotates, any_block_size):
    assert check(transformer(order, rotates=rotates), *inputs(), dynamic=dynamic)[order] == EXPECTED[order]


@either
@pytest.mark.parametrize("stream", [torch.float32, torch.bfloat16])
def test_blocks_are_as_accurate_as_autocast(backend, order, stream, any_block_size):
    def under_autocast(*tensors):
        with torch.autocast(backend.device, torch.bfloat16, enabled=stream == torch.float32):
            return transformer(order)(*tensors)

    tensors = inputs(backend.device, stream)
    exact = observe(transformer(order), [x.double() for x in tensors])
    stock, ours = observe(under_autocast, tensors), observe(compiled(under_autocast, fullgraph=True), tensors)
    assert rewrites()[order] == EXPECTED[order]
    for name, expected in exact.items():
        assert ours[name].dtype == stock[name].dtype
        assert (ours[name] - expected).norm() <= 2 * (stock[name] - expected).norm(), name


@pytest.mark.cpu
@either
@pytest.mark.parametrize("rates", [(1.0, 1e-12), (1e-12, 1.0)])
def test_each_dropout_stays_on_its_branch(order, rates):
    assert check(transformer(order, rates), *inputs())[order] == EXPECTED[order]


@pytest.mark.cpu
@either
@pytest.mark.parametrize("check_derivatives", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_derivatives_take_the_masks_of_forward(order, check_derivatives):
    function = compiled(transformer(order, (0.3, 0.5)), fullgraph=True)
    assert check_derivatives(lambda *tensors: (torch.manual_seed(1), function(*tensors))[1], inputs(), fast_mode=True)
    assert rewrites()[order] >= EXPECTED[order]


@pytest.mark.cpu
@either
def test_a_second_derivative_under_autocast(order):
    def penalty_gradient(function, tensors, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            y = function(*tensors)
        grads = torch.autograd.grad(y, tensors, torch.arange(y.numel()).cos().view_as(y).to(y), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), tensors[0])[0]

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        tensors = inputs(dtype=torch.float32)
        exact, stock = [penalty_gradient(transformer(order), tensors, autocast) for autocast in (False, True)]
        ours = penalty_gradient(compiled(transformer(order), fullgraph=True), tensors, True)
    assert rewrites()[order] == EXPECTED[order] and (ours - exact).norm() <= 2 * (stock - exact).norm()


@pytest.mark.cpu
@either
@pytest.mark.parametrize("trained", [(), ("input",), LAYERS[:3], *[(name,) for name in LAYERS[3:]]], ids=str)
def test_any_part_may_be_all_that_trains(order, trained, any_block_size):
    assert check(transformer(order), *inputs(trained=trained))[order] > 0


@pytest.mark.cpu
@either
@pytest.mark.parametrize("is_learned", [False, True])
def test_a_bias_of_the_scores(order, is_learned):
    def run(bias, *tensors):
        return transformer(order, bias=bias)(*tensors)

    assert check(run, normal(1, HEADS, 5, 5, grad=is_learned), *inputs())[order] > 0


@pytest.mark.cpu
@either
def test_inductor_and_fp8_get_single_layers(order):
    assert order not in check(transformer(order), *inputs(), how=traced)
    compiled(transformer(order), EAGER | {"float8": True})(*inputs())
    assert order not in rewrites() and fastops.backend.report().not_float8


def test_a_pool_and_a_shortcut_join_their_chains():
    def stem_and_block(x, w, weight, bias):
        def unit(x, stride=1):
            return T.batch_norm(T.conv2d(x, w, None, stride, 1), None, None, weight, bias, True)

        x = T.max_pool2d(unit(x).relu(), 3, 2, 1)
        return (unit(unit(x, 2).relu()) + unit(x, 2)).relu()

    tensors = normal(3, 4, 11, 10), normal(4, 4, 3, 3), normal(4), normal(4)
    stem, block = calls_of(batch_norm.chain, stem_and_block, *tensors)
    assert stem[-1] is not None and block[-2] is not None and len(block[3]) == 2
