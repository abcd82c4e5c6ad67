"""Seeded random expressions agree with eager PyTorch, in values and gradients."""

import operator
import random

import pytest
import torch
from torch.nn import functional as T

from fastops import fuse
from fastops.fusion.compiler import cubin
from tests.ops.comparison import DTYPES, LAYOUTS, assert_matches_reference, leaves

SEEDS = range(8)
# Each stays finite and moderate on any input, so that chains of them are well conditioned.
UNARY = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.erf, torch.atan, torch.asinh, operator.neg, T.gelu]
UNARY += [T.silu, T.softplus, T.mish, T.elu, lambda x: (x * x + 1).rsqrt(), lambda x: (-x * x).exp(), lambda x: 1.5 - x]
BINARY = [operator.add, operator.sub, operator.mul, lambda x, y: x / (y * y + 1), lambda x, y: (x.cos() + 2) ** y.sin()]
# Rounding could put a computed value on the other side of a kink, so these see only the arguments.
KINKED = [
    torch.maximum,
    torch.minimum,
    lambda x, y: torch.where(x < y, x.abs(), y.relu()),
    lambda x, y: x.clamp(-0.7, 0.9),
]


def random_case(seed, device):
    generator = random.Random(seed)
    dtype, full = DTYPES[seed % 4], [generator.choice([2, 5, 16]) for _ in range(3)]
    shapes = [full, *([generator.choice([1, size, size]) for size in full[skip:]] for skip in (0, 1))]
    torch.manual_seed(seed)
    tensors = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    steps = [(generator.choice(KINKED), generator.sample(range(3), 2))]
    for known in range(5, generator.randrange(9, 16)):
        table, arity = generator.choice([(UNARY, 1), (BINARY, 2)])
        steps.append((generator.choice(table), [known - 1, generator.randrange(known)][:arity]))
    second = generator.randrange(4, 4 + len(steps))

    def function(x, y, z, number):
        values = [x, y, z, z * number]
        for step, operands in steps:
            values.append(step(*(values[index] for index in operands)))
        return values[-1] + x, values[second] * y - z

    return function, tensors, generator.uniform(-2, 2), generator.choice([torch.clone, *LAYOUTS])


@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_eager(target, seed):
    function, tensors, number, lay_out = random_case(seed, target)
    fused = fuse(function)
    assert_matches_reference(lambda *xs: fused(*xs, number), lambda *xs: function(*xs, number), tensors, lay_out)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_nvrtc_compiles_it(seed, launches, nvrtc):
    function, tensors, number, lay_out = random_case(seed, "cpu")
    outputs = fuse(function)(*leaves(tensors, lay_out), number)
    torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    assert len(launches) >= 2
    for source in set(launches):
        assert cubin(source, (75, 80, 90)[seed % 3]).read_bytes().startswith(b"\x7fELF")
