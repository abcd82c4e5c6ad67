"""Each operation against torch's own. One kernel computes a whole table, which keeps compilations few."""

import itertools
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as T

from fastops import functional as F
from fastops import fuse
from fastops.fusion.graph import C_TYPES
from fastops.fusion.primitives import REAL_FUNCTIONS
from tests.ops.comparison import DTYPES, assert_matches_reference, dtype_name

UNARY = [
    *(getattr(torch, name) for name in REAL_FUNCTIONS if name != "acosh"),
    *(torch.abs, torch.neg, torch.reciprocal, torch.square, torch.special.erf, abs),
    *(T.relu, T.relu6, T.leaky_relu, T.elu, T.gelu, T.silu, T.mish, T.softplus, T.hardswish, T.hardtanh),
    lambda x: torch.acosh(x * x + 2),
    lambda x: T.gelu(x, approximate="tanh"),
    lambda x: T.softplus(-x, beta=2, threshold=5) + T.elu(-x, 0.5) + T.leaky_relu(-x, 0.25),
    lambda x: (x * 8).floor() + (x * 4).ceil() + (x * -4).trunc() + (x * 8).round() + x.sign() * x,
    lambda x: x**3 + x**-2 + x**0.5 + x**-0.5 + x**1.75 + 2**x + x**0 + 3 / x,
    lambda x: x.clamp(0.3, 0.7) + x.clamp_min(0.3) + x.clamp(max=0.7),
    lambda x: x.detach() * x + torch.ones_like(x) - x.masked_fill(x > 0.5, 2),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.pow, torch.atan2, torch.maximum, torch.minimum, torch.fmod),
    lambda x, y: -x % y,
    lambda x, y: torch.add(x, y, alpha=3) * x.sub(y, alpha=0.5),
    lambda x, y: torch.lerp(x, y, 0.25) + x.lerp(y, y),
    lambda x, y: x.addcmul(x, y, value=2) + torch.addcdiv(x, x, y, value=0.5),
    lambda x, y: x.where((x < y) & ~(x >= 0.75) | (y <= 0.25), y * y),
    lambda x, y: torch.where(torch.logical_xor(x != y, x > y), x, 1.5).clamp(min=y),
]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 6.0, 100.0, -100.0]


def side_by_side(table, arity):
    """Each entry has inputs of its own, so that no gradient hides behind another."""
    return lambda *xs: tuple(f(*xs[arity * i : arity * (i + 1)]) for i, f in enumerate(table))


def fused_by_rows(table, arity):
    """The same as one kernel, in which each row picks an entry. Many operands would take long to compile."""

    @fuse
    def pick(row, *xs):
        result = table[0](*xs)
        for index, entry in enumerate(table[1:], 1):
            result = entry(*xs).where(row == index, result)
        return result

    rows = torch.arange(len(table)).view(-1, 1)
    return lambda *xs: pick(rows.to(xs[0].device), *(torch.stack(xs[i::arity]) for i in range(arity))).unbind()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
@pytest.mark.parametrize(("table", "arity"), [(UNARY, 1), (BINARY, 2)], ids=["unary", "binary"])
def test_values_and_gradients(target, table, arity, dtype):
    inputs = [torch.rand(37, dtype=dtype, device=target) * 0.8 + 0.1 for _ in range(arity * len(table))]
    inputs = [x.requires_grad_() for x in inputs]
    # On CUDA, torch's hardswish multiplies by a float32 sixth, even in float64.
    exact = [(lambda x: x * T.relu6(x + 3) / 6) if f is T.hardswish else f for f in table]
    assert_matches_reference(fused_by_rows(table, arity), side_by_side(exact, arity), inputs)


def test_values_at_the_edges(target):
    def function(x, y):
        # Torch's vectorised CPU kernels for these give NaN or the limit at infinity, by instruction set.
        unary = [f(x) for f in UNARY[:-7] if f not in (T.gelu, T.mish)]
        tests = [x.isnan(), x.isinf(), x.isfinite(), x.sign(), x.round(), x == y, x.bool(), x.clamp(y, 1.0 + 0 * y)]
        return (*unary, *tests, *(f(x, y) for f in BINARY[:10]), x.masked_fill(y > 0, -math.inf), x.logical_not())

    x, y = torch.cartesian_prod(*[torch.tensor(SPECIAL, device=target)] * 2).unbind(1)
    torch.testing.assert_close(fuse(function)(x, y), function(x, y), equal_nan=True)


def test_gradients_at_kinks_and_ties(target):
    table = [torch.maximum, torch.minimum, torch.pow, lambda x, y: x.relu() + y.abs(), lambda x, y: T.hardtanh(x) * y]
    function = side_by_side(table, 2)
    pairs = torch.cartesian_prod(*[torch.tensor([0.0, 1.0, 2.0], device=target)] * 2)
    inputs = [pairs[:, index % 2].clone().requires_grad_() for index in range(2 * len(table))]
    assert_matches_reference(fuse(function), function, inputs)


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=dtype_name)
def test_our_activations(target, dtype):
    def ours(x, y):
        return (
            F.gelu(x, "tanh", bias=y),
            F.swiglu(x, y),
            F.geglu(x, y),
            F.softplus(x, 2.0),
            F.elu(x, 0.5),
            F.hardsigmoid(x),
        )

    def theirs(x, y):
        gates = T.silu(x) * y, T.gelu(x) * y
        return T.gelu(x + y, approximate="tanh"), *gates, T.softplus(x, 2.0), T.elu(x, 0.5), T.hardsigmoid(x)

    inputs = [(3 * torch.randn(5, 40, device=target)).to(dtype).requires_grad_() for _ in range(2)]
    assert_matches_reference(fuse(ours), theirs, inputs)


def test_integers_and_conversions(target):
    def function(small, byte, big, mask, x, count):
        exact = small * small, byte - 7, big * count + 1, ~big ^ small, mask + mask, big.abs(), small.relu(), big**2
        converted = x.half().float(), x.bfloat16(), (x * 9).long(), small.to(x.dtype), big.type_as(x), x.double() * 0.1
        return *exact, *converted, small / 2, mask * x, byte.clamp(3, 200), torch.where(mask, 1, 0.5), x.half() == 0.1

    kinds = [(-128, 128, torch.int8), (0, 256, torch.uint8), (-(2**31), 2**31, torch.int64), (0, 2, torch.bool)]
    inputs = [torch.randint(low, high, (43,), dtype=dtype, device=target) for low, high, dtype in kinds]
    inputs += [torch.randn(43, device=target).index_fill(0, torch.tensor(5, device=target), 0.1), 2**30 + 1]
    torch.testing.assert_close(fuse(function)(*inputs), function(*inputs), rtol=0, atol=0)


def test_half_precision_rounds_once(target):
    x = torch.tensor([1.0, 3.0], dtype=torch.bfloat16, device=target)
    assert torch.equal(fuse(lambda x: (x + 1024) - 1024)(x), x)


def test_arithmetic_on_numbers_is_pythons(target):
    def function(x, beta, step):
        return x * ((1 - beta**step) / (step / 2))

    x = torch.randn(9, device=target)
    torch.testing.assert_close(fuse(function)(x, 1 - 1e-9, 3), function(x, 1 - 1e-9, 3), rtol=3e-7, atol=0)


def test_type_promotion_is_torchs():
    def function(x, y):
        return x * y, x / y, x < y, torch.where(x != 0, x, y), x.sin()

    fused = fuse(function)
    tensors = [torch.ones(shape, dtype=dtype) for dtype in C_TYPES for shape in ((), (2,))]
    for x, y in itertools.product(tensors, [*tensors, 2, 2.5, True]):
        assert [z.dtype for z in fused(x, y)] == [z.dtype for z in function(x, y)], (x, y)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
def test_autocast_gives_torchs_dtypes(device, dtype):
    def function(x):
        return (*(f(x) for f in UNARY), *(f(x, x) for f in BINARY), 2 / x, 2**x)

    # Fake tensors, and the setting rather than the context, let a machine without a GPU check CUDA's rules.
    previous = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True), torch.set_autocast_dtype(device, dtype)
    try:
        with FakeTensorMode():
            x = torch.empty(3, dtype=dtype, device=device)
            assert [y.dtype for y in fuse(function)(x)] == [y.dtype for y in function(x)]
    finally:
        torch.set_autocast_enabled(device, False), torch.set_autocast_dtype(device, previous)
