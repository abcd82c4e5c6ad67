import math

import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.spec import Case, Random, Sample

PATHS = ("sm80", "simt")


def layer(shape, filters, kernel, bias=True, **options):
    """`shape` is the input's, and `kernel` has one size for each of its sides."""
    inputs = (shape[-len(kernel) - 1] // options.get("groups", 1), *kernel)
    weight = Random(filters, *inputs, scale=math.prod(inputs) ** -0.5)
    return Sample(Random(*shape), weight, Random(filters) if bias else None, **options)


def draw_layer(rng, rank, longest):
    kind = rng.choice(["dense", "dense", "stem", "grouped", "depthwise"])
    groups = {"grouped": rng.randint(2, 3), "depthwise": rng.choice([3, 8, 20, 40])}.get(kind, 1)
    widths = [1, 5, 8, 16, 24, 72] if kind != "depthwise" else [1]
    inputs, outputs = rng.randint(1, 4) if kind == "stem" else rng.choice(widths), rng.choice(widths)
    kernel, stride, dilation = (
        [rng.choice(c) for _ in range(rank)] for c in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    padding = rng.choice([[rng.randint(0, 3) for _ in range(rank)]] * 3 + ["valid", "same"])
    margins = padding if isinstance(padding, list) else [0] * rank
    least = [max(d * (k - 1) + 1 - 2 * margin, 1) for k, d, margin in zip(kernel, dilation, margins, strict=True)]
    sides = [side + rng.randint(0, longest ** (3 - rank)) for side in least]
    shape = (*rng.choice([(), (1,), (2,), (5,)]), groups * inputs, *sides)
    options = {"stride": 1 if padding == "same" else stride, "padding": padding, "dilation": dilation, "groups": groups}
    return layer(shape, groups * outputs, kernel, rng.random() < 0.5, **options)


CASES = [
    Case(
        F.conv2d,
        T.conv2d,
        small=layer((1, 4, 3, 3), 2, (2, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2),
        samples=[
            layer((2, 16, 6, 5), 24, (3, 3), padding=1),
            layer((2, 3, 11, 12), 8, (7, 7), False, stride=2, padding=3),  # a stem
            layer((2, 12, 6, 7), 12, (3, 3), padding=1, groups=12),  # depthwise
            layer((10, 5, 6), 6, (2, 1), padding="same", dilation=(3, 1), groups=2),
            layer((3, 72, 4, 4), 72, (1, 1), False, stride=2, padding="valid"),
        ],
        large=(
            layer((32, 64, 56, 56), 64, (3, 3), padding=1),
            layer((32, 3, 224, 224), 64, (7, 7), False, stride=2, padding=3),
            layer((256, 256, 14, 14), 256, (3, 3), False, padding=1),
            layer((32, 128, 56, 56), 128, (3, 3), False, stride=2, padding=1),
            layer((16, 256, 56, 56), 64, (1, 1)),
            layer((16, 144, 56, 56), 144, (3, 3), padding=1, groups=144),
        ),
        empty=[
            layer((0, 8, 4, 4), 8, (3, 3)),
            layer((0, 3, 4, 4), 8, (3, 3)),
            layer((0, 4, 4, 4), 4, (3, 3), groups=4),
        ],
        bad=[
            (Sample(Random(4, 4), Random(2, 4, 1, 1)), ValueError, r"shape of input is \(4, 4\)"),
            (Sample(Random(1, 4, 0, 3), Random(2, 4, 1, 1)), ValueError, "only batch may be 0"),
            (Sample(Random(1, 4, 3, 3), Random(2, 3, 1, 1)), ValueError, r"weight .* expected \[out_channels, 4,"),
            (Sample(Random(1, 4, 3, 3), None), TypeError, "weight is of type NoneType"),
            (Sample(Random(1, 4, 3, 3), Random(2, 4, 1, 1), Random(3)), ValueError, "shape of bias"),
            (Sample(Random(1, 4, 3, 3), Random(2, 4, 1, 1, dtype=torch.float64)), TypeError, "dtype of weight"),
            (layer((1, 4, 3, 3), 3, (1, 1), groups=3), ValueError, "groups is 3; .* 4 channels"),
            (layer((1, 4, 3, 3), 3, (1, 1), groups=2), ValueError, "groups is 2; .* 3 filters"),
            (layer((1, 4, 3, 3), 2, (3, 3), dilation=2), ValueError, "no shorter than the dilated kernel"),
            (layer((1, 4, 3, 3), 2, (1, 1), stride=0), ValueError, "stride is 0"),
            (layer((1, 4, 3, 3), 2, (1, 1), stride=1.5), TypeError, "stride is 1.5"),
            (layer((1, 4, 3, 3), 2, (1, 1), padding=(1, -1)), ValueError, r"padding is \(1, -1\)"),
            (layer((1, 4, 3, 3), 2, (1, 1), padding=2**29), ValueError, r"once padded, are below 2\^30"),
            (layer((1, 4, 3, 3), 2, (1, 1), padding="full"), ValueError, "padding is 'full'"),
            (layer((1, 4, 3, 3), 2, (1, 1), padding="same", stride=2), ValueError, "since padding is 'same'"),
        ],
        draw=lambda draw: draw_layer(draw, 2, round(draw.elements**0.25)),
        lower_paths=PATHS,
    ),
    Case(
        F.conv1d,
        T.conv1d,
        small=layer((2, 2, 5), 2, (2,), stride=2, padding=1, dilation=2),
        samples=[
            layer((2, 16, 20), 8, (3,), padding=1),
            layer((1, 50), 5, (10,), stride=5),
            layer((2, 8, 9), 8, (4,), False, padding="same", groups=8),
        ],
        large=(layer((8, 80, 3000), 384, (3,), padding=1),),
        empty=[layer((0, 8, 4), 8, (3,))],
        bad=[
            (Sample(Random(1, 4, 3), Random(2, 4, 1, 1)), ValueError, r"expected \[out_channels, 4, length\]"),
            (layer((1, 4, 3), 2, (1,), stride=(1, 1)), TypeError, "expected an integer"),
        ],
        draw=lambda draw: draw_layer(draw, 1, round(draw.elements**0.25)),
        lower_paths=PATHS,
    ),
]
