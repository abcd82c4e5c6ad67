"""A seeded sweep of pooling's arguments against torch, and inputs that other implementations have got wrong."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.batch_norm import ChannelsLast
from tests.cases.pool import draw_options, on_contiguous
from tests.cases.spec import Random
from tests.ops.comparison import DTYPES, assert_matches_reference

FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"])
def test_sweep(backend, name, seed):
    draw, compared = random.Random(seed), 0
    for _ in range(200 if backend.name == "cuda" else 25):
        options = draw_options(draw, name)
        ours, theirs = partial(getattr(F, name), **options), partial(on_contiguous(getattr(T, name)), **options)
        shape = (draw.randint(1, 2), draw.choice([1, 3, 8, 24]), draw.randint(3, 12), draw.randint(3, 12))
        x = draw.choice([Random, ChannelsLast])(*shape).make(DTYPES[seed % 4], backend.device)
        try:
            stock = getattr(T, name)(x, **options)
        except RuntimeError:
            with pytest.raises(ValueError, match="expected room for a window"):
                ours(x)
            continue
        assert_matches_reference(ours, theirs, [x])
        assert all(ours(x).is_contiguous(memory_format=f) for f in FORMATS if stock.is_contiguous(memory_format=f))
        if name == "max_pool2d":
            (y, indices), expected = (op(x, return_indices=True) for op in (ours, theirs))
            torch.testing.assert_close((y, indices), expected, rtol=0, atol=0)
            assert torch.equal(*(torch.autograd.grad(each, x, y)[0] for each in (y, ours(x))))
        compared += 1
    assert compared > 15


@pytest.mark.parametrize("memory_format", FORMATS)
def test_max_lets_nan_win_and_the_first_of_equals(backend, memory_format):
    x = torch.full((1, 4, 4, 4), -torch.inf, device=backend.device).contiguous(memory_format=memory_format)
    x[..., 0, 1] = torch.nan
    y, indices = F.max_pool2d(x.requires_grad_(), 2, return_indices=True)
    torch.testing.assert_close(y[0, 3].flatten(), x.new_tensor([torch.nan, *[-torch.inf] * 3]), equal_nan=True)
    assert indices[0, 3].flatten().tolist() == [1, 2, 8, 10]
    (grad,) = torch.autograd.grad(F.max_pool2d(x, 2), x, torch.ones_like(y))
    assert grad[0, 3].flatten().nonzero().flatten().tolist() == [1, 2, 8, 10]


@pytest.mark.parametrize("return_indices", [False, True])
def test_a_window_of_nothing_but_padding_has_no_gradient(backend, return_indices):
    x = torch.randn(1, 2, 3, 2, device=backend.device, requires_grad=True)
    y = F.max_pool2d(x, (1, 2), 1, (0, 1), (1, 3), return_indices=return_indices)
    y = y[0] if return_indices else y
    assert y.shape == (1, 2, 3, 1) and y.isneginf().all()
    assert not torch.autograd.grad(y, x, torch.ones_like(y))[0].any()


@pytest.mark.parametrize("op", [F.max_pool2d, F.avg_pool2d])
def test_ceil_mode_starts_no_window_in_the_padding(backend, op):
    y = op(torch.ones(1, 1, 5, 5, device=backend.device), 2, 2, 1, ceil_mode=True)
    assert y.shape == (1, 1, 3, 3) and y.isfinite().all()


@pytest.mark.parametrize("channels", [3, 8])
def test_average_gradient_with_channels_last_and_padding(backend, channels):
    x = ChannelsLast(1, channels, 5, 5).make(torch.float32, backend.device)
    F.avg_pool2d(x, 2, 1, 1).sum().backward()
    assert x.grad.eq(1).all()


def test_max_keeps_one_byte_for_each_output(device):
    y = F.max_pool2d(torch.randn(2, 8, 8, 8, device=device, requires_grad=True), 3, 2, 1)
    assert sum(saved.nbytes for saved in y.grad_fn.saved_tensors) == y.numel()


def test_sizes_stay_dynamic(device):
    def pools(x):
        return F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), 2), (None, 3))

    torch.compiler.reset()
    compiled = torch.compile(pools, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in (("default", (2, 3, 17, 20)), ("fail_on_recompile", (4, 5, 22, 19))):
        x = torch.randn(shape, device=device)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), pools(x))
