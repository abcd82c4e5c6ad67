"""Seeded graphs that are one or two steps away from a pattern give the values and gradients of eager mode."""

import os
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.backend.patterns import PATTERNS, N
from tests.backend.running import assert_alike, compiled, normal, observe, reasons, rewrites, traced

pytestmark = pytest.mark.cpu

FIRST, COUNT = map(int, os.environ.get("FASTOPS_NEAR_MISSES", "0 40").split())
BENDS = ("return", "reuse", "write", "write view", "write later", "detach", "no_grad", "straight through", "round")
BENDS += ("transpose", "flip", "broadcast", "shrink", "scale", "shift", "hook", "raw")


class Twist:
    """`draws` has a random number for each joint and each spelling. Only the joints in `bent` leave the pattern."""

    def __init__(self, draws, bent=()):
        self.draws, self.bent, self.joints = draws, bent, []
        self.extra, self.pending = [], []

    def spelling(self, name, *options):
        return options[self.draws[f"spelling of {name}"] % len(options)]

    def choice(self, name, right, *wrong):
        self.joints.append(name)
        return wrong[self.draws[name] % len(wrong)] if name in self.bent else right

    def number(self, name, right):
        return self.choice(name, right, right * 1.0001, right * 2, -right)

    def dim(self, name):
        return self.choice(name, -1, 0, 1, -2)

    def __call__(self, name, x):
        for late in self.pending:
            late.mul_(2)
        self.pending = []
        bend = self.choice(name, None, *BENDS)
        return x if bend is None else self.bend(x, bend, self.draws[name] // len(BENDS))

    def bend(self, x, bend, draw):
        dim, other = draw % x.dim(), draw // 7 % x.dim()
        if bend in ("transpose", "flip"):
            return x.transpose(dim, other) if bend == "transpose" else x.flip(dim)
        if bend in ("broadcast", "shrink"):
            return x.narrow(dim, 0, 1).expand_as(x) if bend == "broadcast" else x.narrow(dim, 0, 1)
        if bend in ("return", "reuse", "raw"):
            self.extra.append(x if bend == "return" else x * 3 if bend == "reuse" else x.as_strided((2,), (1,)) + 0)
        elif bend == "write view":
            x.select(dim, 0).zero_()
        elif not x.is_floating_point():
            return ~x if x.dtype == torch.bool else x + 1
        elif bend == "write":
            x.mul_(1.5)
        elif bend == "write later":
            self.pending.append(x)
        elif bend in ("no_grad", "straight through"):
            with torch.no_grad():
                return x * 1 if bend == "no_grad" else x.clamp_(-1, 1)
        elif bend == "hook":
            return Reverse.apply(x)
        elif bend in ("detach", "round"):
            return x.detach() if bend == "detach" else x.float().double()
        else:
            return x * 1.25 if bend == "scale" else x + 0.25
        return x


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Draws(dict):
    def __init__(self, seed):
        self.seed = seed

    def __missing__(self, name):
        return self.setdefault(name, random.Random(f"{self.seed} {name}").getrandbits(24))


def program(function, draws, bent=(), joints=None):
    def run(*inputs):
        twist = Twist(draws, bent)
        twist.buffers = {"first": inputs[-4:-2], "second": inputs[-2:]}
        result = function(twist, *inputs[:-4])
        if joints is not None:
            joints.extend(twist.joints)
        return result, twist.extra

    return run


def inputs_for(shapes, seed):
    torch.manual_seed(seed)
    return [*[normal(*shape) for shape in shapes], *[normal(N, grad=False).abs() for _ in range(4)]]


@pytest.fixture(autouse=True)
def exact_sdpa():
    """The fused one has the wrong gradient for a query whose keys are all hidden by a finite number."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def near_miss(name, seed):
    """The first draw that eager mode can run and that gives no NaN."""
    function, shapes, _ = PATTERNS[name]
    inputs, choose = inputs_for(shapes, seed), random.Random(f"{name} {seed}")
    while True:
        draws, joints = Draws(choose.random()), []
        observe(program(function, draws, joints=joints), inputs)
        bent = tuple(choose.sample(sorted(set(joints)), choose.choice((1, 1, 2))))
        for has_gradients in (True, False):
            try:
                with torch.set_grad_enabled(has_gradients):
                    expected = observe(program(function, draws, bent), inputs)
            except (RuntimeError, ValueError, IndexError):
                continue
            if not any(x.isnan().any() for x in expected.values()):
                return program(function, dict(draws), bent), inputs, has_gradients, expected


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", PATTERNS)
def test_every_spelling_of_a_pattern_is_rewritten(name, seed):
    function, shapes, expected = PATTERNS[name]
    draws, inputs = Draws(seed), inputs_for(shapes, seed)
    eager = observe(program(function, draws), inputs)
    assert_alike(observe(compiled(program(function, dict(draws)), fullgraph=True), inputs), eager)
    assert expected <= rewrites().keys()


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 8)) for seed in range(FIRST, FIRST + COUNT)]
)
@pytest.mark.parametrize("name", PATTERNS)
def test_a_near_miss_gives_the_eager_results(name, seed):
    run, inputs, has_gradients, expected = near_miss(name, seed)
    with torch.set_grad_enabled(has_gradients):
        ours = observe((traced if seed % 4 == 3 else compiled)(run, fullgraph=True, dynamic=seed % 8 == 6), inputs)
    # A cast to float32 rounds the gradients too, before or after they are summed.
    gradients = [{key: side.pop(key) for key in list(side) if "gradient" in key} for side in (ours, expected)]
    assert_alike(ours, expected)
    assert_alike(*gradients, tolerance=1e-6)
    assert "failed with" not in reasons()
