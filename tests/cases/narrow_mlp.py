import itertools

import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.spec import Case, Random, Sample

ACTIVATIONS = {"relu": T.relu, "gelu": T.gelu, "gelu_tanh": lambda x: T.gelu(x, approximate="tanh"), "silu": T.silu}


def reference(x, *parameters, activation="relu"):
    x = T.linear(x, *parameters[:2])
    return reference(ACTIVATIONS[activation](x), *parameters[2:], activation=activation) if parameters[2:] else x


def sample(rows, *widths, biases=(True,), **options):
    parameters = []
    for (inputs, outputs), has_bias in zip(itertools.pairwise(widths), itertools.cycle(biases)):
        parameters += [Random(outputs, inputs, scale=(2 / inputs) ** 0.5), Random(outputs) if has_bias else None]
    return Sample(Random(*rows, widths[0]), *parameters, **options)


def draw_sample(draw):
    widths = [draw.size(1, 128) for _ in range(draw.randint(2, 5))]
    biases, activation = [draw.chance(0.7) for _ in widths], draw.choice(["gelu", "gelu_tanh", "silu"])
    return sample(draw.split(draw.size(1, draw.elements // 64)), *widths, biases=biases, activation=activation)


# Where a sum lies within rounding of zero, ReLU's gradient is a matter of luck, so the larger samples are smooth.
CASES = [
    Case(
        F.narrow_mlp,
        reference,
        small=sample([3], 2, 3, 2, 1, activation="silu"),
        samples=[
            sample([2, 20], 64, 64, 64, 64, activation="silu"),
            sample([37], 3, 16, 16, 4),
            sample([19], 39, 128, 72, 128, biases=(False, True), activation="gelu_tanh"),
            sample([1100], 32, 17, 32, biases=(False,), activation="gelu"),
            sample([130], *[24, 40] * 4, 7, activation="silu"),
            sample([], 5, 9),
        ],
        empty=[sample([2, 0], 8, 16, 4)],
        bad=[
            (Sample(Random(2, 4), Random(4, 4)), ValueError, "the number of parameters is 1"),
            (sample([2], *[4] * 10), ValueError, "1 to 8 layers"),
            (sample([2], 129, 4), ValueError, "1 to 128 features"),
            (sample([2], 4, 129, 4), ValueError, r"w1 is \(129, 4\)"),
            (Sample(Random(2, 4), Random(5, 4), None, Random(3, 4), None), ValueError, r"w2 is \(3, 4\)"),
            (Sample(Random(2, 4), Random(5, 4), Random(4)), ValueError, r"b1 is \(4,\)"),
            (Sample(Random(2, 4), None, None), TypeError, "w1 is of type NoneType"),
            (Sample(Random(2, 4), Random(5, 4, dtype=torch.float64), None), TypeError, "dtype of w1"),
            (sample([2], 4, 4, activation="tanh"), ValueError, "activation is 'tanh'"),
        ],
        draw=draw_sample,
        large=(
            sample([100_003], *[64] * 5, activation="silu"),
            sample([50_000], *[128] * 9, activation="gelu_tanh"),
            sample([70_001], 27, 32, 32, 3, activation="gelu"),
        ),
        lower_paths=("simt",),
    )
]
