import math

import torch

from fastops import functional as F
from tests.cases.spec import Case, Random, Sample

# Along rows, across them, in slices, in several stages, and over nothing.
PROBLEMS = [
    ((6, 10, 64), 1),
    ((37, 49), -1),
    ((3, 2, 4, 5, 2), (0, 2, -1)),
    ((2, 40000), 1),
    ((2500, 19), 0),
    ((3, 700, 3), [1]),
    ((9, 33), ()),
    ((4, 1, 3), 1),
    ((), 0),
]
LARGE_PROBLEMS = [((16384, 768), 0), ((32, 64, 28, 28), (0, 2, 3)), ((3000, 3001), ()), ((70000, 2, 8), 1)]


def reduce_case(op, reference, empty, bad):
    def sample(shape, dim, **options):
        return Sample(Random(*shape, shift=min(0.5, 5e4 / max(math.prod(shape), 1))), dim, **options)  # within float16

    def draw_sample(draw):
        shape = draw.shape(1, 5)
        dims = draw.sample(range(len(shape)), draw.randint(1, len(shape)))
        return sample(shape, [dim - len(shape) * draw.chance() for dim in dims], **draw.some(keepdim=True))

    return Case(
        op,
        reference,
        small=sample((2, 3, 4), (0, 2), keepdim=True),
        samples=[sample(*problem) for problem in PROBLEMS],
        empty=[sample((0, 8), 1), *[sample(*problem) for problem in empty]],
        bad=[
            (sample((2, 3), 2), IndexError, "dim is 2; expected -2 to 1"),
            (sample((2, 3), (1, -1)), ValueError, "expected each dimension at most once"),
            (sample((2, 3), 1.0), TypeError, "dim is 1.0; expected an integer"),
            *bad,
        ],
        draw=draw_sample,
        large=tuple(sample(*problem) for problem in LARGE_PROBLEMS),
    )


def sum_case(op, reference):
    bad = [(Sample(Random(3), dtype=torch.int64), TypeError, "dtype is torch.int64")]
    case = reduce_case(op, reference, [((0, 8), 0), ((3, 0), ())], bad)
    case.samples += [Sample(Random(5, 24, shift=0.5), 0, dtype=torch.float64), Sample(Random(5, 24, shift=0.5))]
    return case


CASES = [
    sum_case(F.sum, torch.sum),
    sum_case(F.mean, torch.mean),
    reduce_case(F.amax, torch.amax, [], [(Sample(Random(3, 0), 1), ValueError, "no size of 0 among the reduced")]),
]
