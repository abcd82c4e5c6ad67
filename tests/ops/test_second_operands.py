"""A second pair of operands that extends a product's k, under each epilogue and on each tile."""

import pytest
import torch

from fastops.ops.matrix import linear_kernels as ops
from tests.ops import test_linear_kernels
from tests.ops.comparison import off_by_one, padded_rows, reversed_strides
from tests.ops.test_linear_kernels import BF16, F16, F32, F64, check

random, plan, launches_of = test_linear_kernels.random, test_linear_kernels.plan, test_linear_kernels.launches_of


def calls(new, tokens, n, k, rank, dtype=BF16):
    x, matrix, up, grad = new(1, tokens, k), new(n, k), new(n, k), new(1, tokens, n)
    low, b, up_b, a = new(tokens, rank), new(n, rank), new(n, rank), new(rank, k)
    tables = (new(1, tokens, 32), new(1, tokens, 32), 1, 64, False)
    yield ops.linear_forward, x, matrix, new(n), grad, dtype, False, low, b
    yield ops.linear_activation_forward, x / 8, matrix, None, "gelu", True, False, low / 8, b
    yield ops.linear_gate_forward, x / 8, matrix, None, up, None, "silu", True, False, low / 8, b, up_b
    if n % 64 == 0:
        yield ops.linear_rope_forward, x, matrix, None, *tables, False, low, b
    yield ops.linear_backward, grad, x, dtype, None, matrix, None, None, new(1, tokens, k), False, low, a
    yield ops.linear_backward, grad, None, None, None, matrix, new(1, tokens, k), new(1, tokens, k), None, False, low, a


def test_every_tile(random, plan):
    """The first pair ends inside a stage, and the second has two."""
    for call in calls(random, 140, 128, 72, 72):
        check(*call)


@pytest.mark.parametrize("lay_out", [torch.clone, off_by_one, padded_rows, reversed_strides])
@pytest.mark.parametrize("sizes", [(9, 13, 21, 3), (2, 64, 512, 16), (4, 8, 0, 8), (0, 8, 8, 8)], ids=str)
def test_any_size_and_layout(kernels, random, sizes, lay_out):
    kernels.must_launch = sizes[0] > 0
    for call in calls(lambda *shape: lay_out(random(*shape)) if all(shape) else random(*shape), *sizes):
        check(*call)


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_other_dtypes(random, dtype):
    for call in calls(lambda *shape: random(*shape, dtype=dtype), 20, 24, 40, 8, dtype):
        check(*call)


def test_on_hopper_it_costs_no_launch(random, launches_of):
    for op, *arguments in calls(random, 140, 128, 64, 64):
        without = arguments[: -3 if op is ops.linear_gate_forward else -2]
        assert launches_of(op, *arguments) == launches_of(op, *without)


def test_a_pair_that_does_not_fit_is_refused(kernels, random):
    kernels.must_launch = False
    with pytest.raises(ValueError, match="a second pair of operands that fits"):
        ops.linear_forward(random(4, 8), random(8, 8), None, None, BF16, False, random(5, 8), random(8, 8))
