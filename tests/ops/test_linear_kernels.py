"""The linear layer's kernels, called directly, against their plain bodies in float64."""

import itertools

import pytest
import torch

from fastops.ops.matrix import linear_kernels as ops
from tests.ops.comparison import off_by_one, padded_rows, reversed_strides
from tests.tolerance import assert_as_accurate

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
PATHS = ["sm90", "sm80", "simt"]


@pytest.fixture
def random(kernels):
    return lambda *shape, dtype=BF16: torch.randn(shape).to(kernels.device, dtype)


def check(op, *arguments):
    """The peer is the plain body, rounded once."""

    def copies(dtype=None):
        return [x.to("cpu", dtype, copy=True) if isinstance(x, torch.Tensor) else x for x in arguments]

    def results(function, given):
        returned = function(*given)
        mutated = given[:1] if op is ops.linear_backward_accumulate else []
        return [*mutated, *(returned if isinstance(returned, tuple) else [returned])]

    expected, peers, exacts = results(op.allocate, copies()), results(op.body, copies()), results(op.body, copies(F64))
    for index, (ours, like, peer, exact) in enumerate(
        zip(results(op, arguments), expected, peers, exacts, strict=True)
    ):
        assert (ours is None) == (like is None)
        if ours is not None:
            assert (ours.dtype, ours.shape) == (like.dtype, like.shape) and ours.is_contiguous()
            assert_as_accurate(ours, peer.to(ours.dtype), exact, what=f"result {index}")


@pytest.mark.parametrize("lay_out", [torch.clone, off_by_one, padded_rows, reversed_strides])
@pytest.mark.parametrize("sizes", [(35, 72, 40), (9, 13, 21), (0, 8, 8), (4, 0, 8), (4, 8, 0)], ids=str)
def test_any_size_and_layout(kernels, random, sizes, lay_out):
    length, n, k = sizes

    def new(*shape, dtype=BF16):
        return lay_out(random(*shape, dtype=dtype)) if all(shape) else random(*shape, dtype=dtype)

    x, matrix, bias, grad = new(2, length, k), new(n, k), new(n, dtype=F32), new(2, length, n)
    kernels.must_launch = n > 0
    check(ops.linear_forward, x, matrix, bias, None, BF16, False)
    check(ops.linear_forward, x, matrix, None, new(2, length, n, dtype=F32), F32, False)
    for save in (False, True):
        check(ops.linear_activation_forward, x, matrix, bias, "gelu", save, False)
        check(ops.linear_gate_forward, x, matrix, None, new(n, k), None, "silu", save, False)
    like_x = new(2, length, k)
    for extras in [(None, None, None), (like_x, None, None), (like_x, x, None), (None, None, like_x)]:
        check(ops.linear_backward, grad, x, F32, BF16, matrix, *extras, False)
    check(ops.linear_backward_accumulate, random(n, k), grad, x, None, F32, matrix, None, None, None, False)
    check(ops.linear_wgrad_pair, grad, x, F32, None, x, None, None, F32, False)


@pytest.mark.parametrize("path", PATHS)
def test_only_the_wanted_gradients(random, monkeypatch, path):
    monkeypatch.setenv("FASTOPS_PATH", path)
    grad, x, matrix = random(70, 24), random(70, 40), random(24, 40)
    for weight, bias_dtype, given in itertools.product([(None, None), (x, BF16)], [None, F32], [None, matrix]):
        check(ops.linear_backward, grad, *weight, bias_dtype, given, None, None, None, False)


def test_a_total_that_cannot_take_the_gradient_is_refused(kernels, random):
    kernels.must_launch = False
    grad, x = random(8, 16), random(8, 24)
    for total in (random(24, 16).T, random(16, 16), random(16, 24, dtype=torch.float16)):
        with pytest.raises(ValueError, match="linear_backward_accumulate: expected"):
            ops.linear_backward_accumulate(total, grad, x, *[None] * 6, False)
