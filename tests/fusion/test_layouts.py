"""Indexing: strides, broadcasting, and the sums that undo it."""

import functools
import random

import pytest
import torch

from fastops import fuse
from fastops.fusion import execution, op, plan
from tests.fusion import host
from tests.ops.comparison import DTYPES, LAYOUTS, assert_matches_reference, dtype_name, reversed_strides


def affine(x, y, b):
    return x * y + b


fused = fuse(affine)


def normal(*shapes, device, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_any_strides_and_offset(target, dtype):
    for lay_out in LAYOUTS:
        assert_matches_reference(fused, affine, normal(*[(3, 5, 24)] * 3, device=target, dtype=dtype), lay_out)
    inputs = normal((7, 19), (7, 19), (19,), device=target, dtype=dtype)
    assert_matches_reference(fused, affine, inputs, lay_out_upstream=lambda g: g[:1, :1].expand(g.shape))


def test_random_broadcasts_sum_exactly(target):
    """Small whole numbers add up without rounding, so one element that is lost or counted twice shows."""
    generator = random.Random(0)
    wide = [(70000,), (4500, 3), (3, 4500), (2, 3) * 4]
    for full in wide + [[generator.choice([1, 2, 3, 8, 13]) for _ in range(generator.randrange(5))] for _ in range(40)]:
        shapes = [[generator.choice([1, size]) for size in full] for _ in range(2)]
        shapes = [full, shapes[0], shapes[1][generator.randrange(len(full) + 1) :]]
        lay_out = generator.choice([torch.clone, *LAYOUTS])
        inputs = [lay_out(torch.randint(-3, 4, shape, device=target).float()) for shape in shapes]
        inputs = [x.detach().requires_grad_() for x in inputs]
        grad = torch.randint(-3, 4, full, device=target).float()
        ours, theirs = ((y := f(*inputs), *torch.autograd.grad(y, inputs, grad)) for f in (fused, affine))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=f"{shapes}, {lay_out.__name__}")


@pytest.mark.parametrize("shape", [(1003, 21), (3, 7001), (2, 5, 2111), (5, 2, 3, 702)], ids=str)
def test_a_thread_takes_several_places_of_a_large_broadcast(target, monkeypatch, shape):
    monkeypatch.setattr(plan, "_THREADS_TO_FILL_A_GPU", 64)
    x, y, b = (torch.randint(-9, 10, each, device=target).float() for each in (shape, shape[-1:], (*shape[:-1], 1)))
    torch.testing.assert_close(fused(x, y, b), affine(x, y, b), rtol=0, atol=0)


def test_the_sine_is_within_two_ulp(target):
    multiples = torch.arange(-32000, 32000) * torch.tensor(torch.pi, dtype=torch.float64)
    x = torch.cat([multiples.float(), *[torch.randn(50000) * 10.0**power for power in (-30, -3, 0, 2, 5, 9)]])
    sine, exact = fuse(lambda x: x.sin()), x.double().sin()
    ulp = torch.ldexp(torch.ones_like(exact), exact.frexp().exponent - 24)
    assert ((sine(x.to(target)).cpu() - exact).abs() <= 2 * ulp).all()
    special = sine(torch.tensor([0.0, -0.0, torch.inf, torch.nan], device=target))
    assert special[:2].signbit().tolist() == [False, True] and special[2:].isnan().all()


def test_a_sum_in_half_precision_rounds_once(target):
    x, b = normal((5000, 3), (3,), device=target, dtype=torch.bfloat16)
    (grad,) = torch.autograd.grad(fuse(torch.add)(x, b), b, torch.ones_like(x))
    assert torch.equal(grad, torch.full_like(b, 5000))


def test_lanes_beyond_a_row_stay_out_of_sums(target):
    def function(x, scale):
        return x.log() * scale

    inputs = [torch.rand(shape, device=target).add(1).requires_grad_() for shape in ((3, 5), (3, 1))]
    assert_matches_reference(fuse(function), function, inputs)


def test_empty_tensors(target):
    inputs = normal((2, 0, 5), (2, 1, 1), (5,), device=target)
    y = fused(*inputs)
    assert y.shape == (2, 0, 5)
    for grad, x in zip(torch.autograd.grad(y, inputs, y), inputs, strict=True):
        assert torch.equal(grad, torch.zeros_like(x))


def test_outputs_have_their_own_shapes(target):
    def function(x, y):
        return x * 2, x * y, y.exp(), torch.zeros_like(x) + y, x

    assert_matches_reference(fuse(function), function, normal((4, 1), (6,), device=target))


def test_a_permuted_input_gives_a_permuted_output(target):
    x, b = normal((2, 8, 3, 5), (8, 1, 1), device=target)
    for permuted in (x.contiguous(memory_format=torch.channels_last), reversed_strides(x)):
        assert fused(b, permuted, b).stride() == permuted.stride()


def test_one_kernel_serves_every_size_layout_and_number(launches):
    scaled = fuse(lambda x, y, scale, shift: x * y * scale + shift)
    for index, shape in enumerate([(1,), (1024,), (7, 9), (2, 1, 3, 50)]):
        x = LAYOUTS[index](torch.randn(shape))
        assert torch.equal(scaled(x, x[..., :1], index / 2, index), x * x[..., :1] * (index / 2) + index)
    assert len(launches) == 4 and len(set(launches)) == 1


def test_source_shows_what_runs(launches):
    inputs = normal((300, 16), (300, 16), (16,), device="cpu")
    y = fused(*inputs)
    assert launches == [fused.source(*inputs)]
    y.backward(y.detach())
    assert "\n".join(dict.fromkeys(launches[1:])) == fused.backward_source(*inputs)


def test_offsets_beyond_32_bits(launches, monkeypatch):
    """Only the last block runs, so only the last pages of the output are ever touched."""
    rows = 2**16 + 8
    x, y = torch.arange(-7, rows - 7).short().view(-1, 1), torch.arange(2**15, dtype=torch.int16)

    def last_block(source, blocks, arguments):
        host.launch(source, blocks, arguments, first_block=blocks - 1)

    monkeypatch.setattr(op, "run_plain", functools.partial(execution.run_kernels, launcher=last_block))
    z = fuse(torch.ne)(x + 32767, y)
    assert z.numel() > 2**31 and torch.equal(z[-1, -2048:], y[-2048:] != 32767)
