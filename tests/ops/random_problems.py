"""A seeded problem for a case: its sizes and options, its dtype, each tensor's layout, and which need gradients."""

from dataclasses import dataclass

import torch

from tests.cases.draw import Draw
from tests.cases.spec import FLOAT_DTYPES, Indices, Random
from tests.ops.comparison import among_poison, as_tuple, gradients, leaves, to_double
from tests.tolerance import FORWARD_FACTOR, GRADIENT_FACTOR, assert_as_accurate

FEW_ELEMENTS, POOLED_TRIALS = 256, 16


def scattered(draw, x):
    """The same values among poison: dimensions in any order, with gaps between rows or elements, at any offset."""
    order = draw.sample(range(x.dim()), x.dim()) if draw.chance(0.4) else list(range(x.dim()))
    if x.dim() > 2 and draw.chance(0.2):
        order = [0, *range(2, x.dim()), 1]  # channels last
    padded = draw.choice(order) if order and draw.chance(0.3) else None
    strides, span = [0] * x.dim(), draw.choice([2, 3]) if draw.chance(0.15) else 1
    for dim in reversed(order):
        # No address depends on the stride of a size of 1, so torch lets it be anything.
        strides[dim] = draw.randint(0, 9) if x.shape[dim] == 1 and draw.chance(0.3) else span
        span *= max(x.shape[dim], 1) + (draw.choice([1, 3, 8]) if dim == padded else 0)
    offset = draw.choice([1, 2, 3, 4, 8]) if draw.chance(0.3) else 0
    return among_poison(x, (offset + span + 8,)).as_strided(x.shape, strides, offset).copy_(x)


def any_layout(draw, x, may_repeat):
    """Sometimes with a stride of 0, which repeats one slice and so changes the values."""
    if draw.chance(0.25):
        return x.clone()
    if may_repeat and x.dim() and x.numel() and draw.chance(0.15):
        return scattered(draw, x.narrow(draw.randrange(x.dim()), 0, 1)).expand(x.shape)
    return scattered(draw, x)


def packed(x):
    return x.clone(memory_format=torch.contiguous_format)


@dataclass
class Result:
    name: str
    factor: int
    ours: torch.Tensor
    peer: torch.Tensor
    exact: torch.Tensor


class Problem:
    """Values come from the CPU's generator, so a seed is the same problem on every backend."""

    def __init__(self, case, seed, elements):
        self.case, self.draw = case, Draw(f"{case.name} {seed}", elements=elements)
        self.seed, self.dtype = seed, FLOAT_DTYPES[seed % len(FLOAT_DTYPES)]
        self.sample = self.draw.choice(case.empty) if self.draw.chance(0.03) else case.draw(self.draw)
        self.path = self.draw.choice(["sm90", "sm90", *case.lower_paths])
        recipes = enumerate(self.sample.recipes)
        variables = [index for index, recipe in recipes if isinstance(recipe, Random) and not recipe.constant]
        count = len(variables) if self.draw.chance() else self.draw.randint(1, len(variables))
        self.wanted = self.draw.sample(variables, count)
        self.layouts, self.repeats = [], False

    def __str__(self):
        arguments = [*enumerate(self.sample.args), *self.sample.kwargs.items()]
        options = {name: value for name, value in arguments if not isinstance(value, Random | Indices)}
        return f"seed {self.seed}, {self.path}, {options}, gradients of {self.wanted}, layouts {self.layouts}"

    def trial(self, device, may_repeat):
        """Each output and gradient, for fresh values in fresh layouts. torch gets contiguous copies."""
        tensors, call = self.sample.make(self.dtype, device)
        ours_in = [
            any_layout(self.draw, x.detach(), may_repeat and (isinstance(recipe, Random) or type(recipe) is Indices))
            for x, recipe in zip(tensors, self.sample.recipes, strict=True)
        ]
        for index in self.wanted:
            ours_in[index].requires_grad_()
        peer_in = leaves(ours_in, packed)
        exact_in = leaves(peer_in, to_double)
        peer, exact = (as_tuple(call(self.case.reference, *inputs)) for inputs in (peer_in, exact_in))
        upstream = [any_layout(self.draw, torch.randn(y.shape, dtype=torch.float64).to(y), may_repeat) for y in peer]
        pristine = [packed(g) for g in upstream]
        if may_repeat:
            self.layouts = [describe(x) for x in (*ours_in, *upstream)]
            self.repeats = any(map(has_repeats, (*ours_in, *upstream)))

        ours = as_tuple(call(self.case.op, *ours_in))
        assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in peer]
        grads = (
            gradients(ours, ours_in, upstream),
            gradients(peer, peer_in, pristine),
            gradients(exact, exact_in, pristine),
        )
        for after, before in zip([*ours_in, *upstream], [*peer_in, *pristine], strict=True):
            assert torch.equal(after, before), "an input or an upstream gradient was overwritten"
        outputs = zip(ours, peer, exact, strict=True)
        return [
            *[Result(f"output {i}", FORWARD_FACTOR, *sides) for i, sides in enumerate(outputs)],
            *[
                Result(f"gradient {i}", GRADIENT_FACTOR, *sides)
                for i, *sides in zip(sorted(self.wanted), *grads, strict=True)
            ],
        ]

    def check(self, device):
        """The tolerance rests on the largest error and the largest value, which are luck among a few sums that cancel.

        Repeated values likewise leave few distinct results, or none but zero. Only such a result, if it misses, is
        judged again with further trials. Its own error stays among theirs, so a wrong element still fails.
        """
        torch.manual_seed(self.draw.getrandbits(32))
        more = []
        for index, result in enumerate(self.trial(device, may_repeat=True)):
            try:
                judge([result])
            except AssertionError:
                if result.exact.numel() >= FEW_ELEMENTS and not self.repeats:
                    raise
                more = more or [self.trial(device, may_repeat=False) for _ in range(POOLED_TRIALS - 1)]
                judge([result, *[trial[index] for trial in more]])


def has_repeats(x):
    return any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True))


def describe(x):
    return f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)} by {x.stride()} at {x.storage_offset()}"


def judge(results):
    sides = [torch.stack([getattr(result, side).detach() for result in results]) for side in ("ours", "peer", "exact")]
    assert_as_accurate(*sides, results[0].factor, results[0].name)
