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


def transposed(shape, channels, kernel, bias=True, **options):
    groups = options.get("groups", 1)
    inputs = shape[-len(kernel) - 1]
    weight = Random(inputs, channels // groups, *kernel, scale=(inputs // groups * math.prod(kernel)) ** -0.5)
    return Sample(Random(*shape), weight, Random(channels) if bias else None, **options)


def draw_layer(rng, rank, longest, is_transposed=False):
    kind = rng.choice(["dense", "dense", "stem", "grouped", "narrow", "depthwise"])
    many = rng.choice([3, 8, 20, 40])
    groups = {"grouped": rng.randint(2, 3), "narrow": many, "depthwise": many}.get(kind, 1)
    widths = {"narrow": [1, 2, 4], "depthwise": [1]}.get(kind, [1, 5, 8, 16, 24, 72 if rank < 3 else 40])
    inputs, outputs = rng.randint(1, 4) if kind == "stem" else rng.choice(widths), rng.choice(widths)
    kernel, stride, dilation = (
        [rng.choice(c) for _ in range(rank)] for c in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    batch, reach = rng.choice([(), (1,), (2,), (5,)]), round(longest ** (2 / rank))
    if is_transposed:
        sides = [1 + rng.randint(0, reach // step) for step in stride]
        spans = [(n - 1) * s + d * (k - 1) for n, s, d, k in zip(sides, stride, dilation, kernel, strict=True)]
        options = {"stride": stride, "dilation": dilation, "groups": groups}
        options["padding"] = [rng.randint(0, min(span // 2, 3)) for span in spans]
        options["output_padding"] = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
        return transposed((*batch, groups * outputs, *sides), groups * inputs, kernel, rng.random() < 0.5, **options)
    padding = rng.choice([[rng.randint(0, 3) for _ in range(rank)]] * 3 + ["valid", "same"])
    margins = padding if isinstance(padding, list) else [0] * rank
    least = [max(d * (k - 1) + 1 - 2 * margin, 1) for k, d, margin in zip(kernel, dilation, margins, strict=True)]
    sides = [side + rng.randint(0, reach) for side in least]
    shape = (*batch, groups * inputs, *sides)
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
            layer((2, 32, 5, 6), 32, (3, 3), padding=1, stride=(1, 2), groups=8),  # merged
        ],
        large=(
            layer((32, 64, 56, 56), 64, (3, 3), padding=1),
            layer((32, 3, 224, 224), 64, (7, 7), False, stride=2, padding=3),
            layer((256, 256, 14, 14), 256, (3, 3), False, padding=1),
            layer((32, 128, 56, 56), 128, (3, 3), False, stride=2, padding=1),
            layer((16, 256, 56, 56), 64, (1, 1)),
            layer((16, 144, 56, 56), 144, (3, 3), padding=1, groups=144),
            layer((16, 128, 56, 56), 128, (3, 3), False, padding=1, groups=32),
            layer((16, 1024, 14, 14), 1024, (3, 3), False, padding=1, stride=2, groups=32),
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
    Case(
        F.conv3d,
        T.conv3d,
        small=layer((1, 2, 3, 2, 2), 2, (2, 2, 1), stride=(2, 1, 1), padding=(1, 0, 1), dilation=(2, 1, 1), groups=2),
        samples=[
            layer((2, 16, 3, 4, 5), 24, (3, 3, 3), padding=1),
            layer((1, 3, 5, 7, 8), 8, (3, 5, 5), False, stride=(1, 2, 2), padding=(1, 2, 2)),
            layer((2, 16, 5, 3, 3), 16, (1, 3, 3), padding="same"),  # planes that are images
            layer((2, 16, 7, 2, 2), 8, (2, 1, 1), stride=3),
            layer((6, 4, 4, 4), 6, (3, 3, 3), padding=1, groups=6),
        ],
        large=(
            layer((2, 128, 8, 32, 32), 128, (3, 3, 3), padding=1),
            layer((4, 64, 9, 17, 17), 96, (3, 3, 3), stride=2),
        ),
        empty=[layer((0, 8, 3, 3, 3), 8, (2, 2, 2))],
        bad=[
            (Sample(Random(4, 3, 3), Random(2, 4, 1, 1, 1)), ValueError, r"\[batch, channels, depth, height, width\]"),
            (layer((1, 4, 3, 3, 3), 2, (1, 1, 1), stride=(1, 1)), TypeError, "expected one or three integers"),
            (layer((1, 4, 2, 3, 3), 2, (3, 1, 1)), ValueError, "no shorter than the dilated kernel"),
        ],
        draw=lambda draw: draw_layer(draw, 3, round(draw.elements**0.2)),
        lower_paths=PATHS,
    ),
    Case(
        F.conv_transpose2d,
        T.conv_transpose2d,
        small=transposed(
            (1, 2, 2, 2), 4, (2, 2), stride=(3, 1), padding=(1, 0), output_padding=1, dilation=(1, 2), groups=2
        ),
        samples=[
            transposed((2, 24, 5, 6), 16, (4, 4), stride=2, padding=1),
            transposed((2, 16, 5, 4), 3, (3, 3), stride=2, padding=1, output_padding=1),  # a stem, backwards
            transposed((2, 12, 4, 3), 12, (2, 3), stride=3, output_padding=(2, 0), groups=12),  # depthwise, with gaps
            transposed((16, 3, 4), 32, (1, 2), stride=2, dilation=(1, 2), groups=8),  # merged, with gaps
            transposed((3, 72, 1, 1), 72, (4, 4), False),
        ],
        large=(transposed((16, 256, 32, 32), 128, (4, 4), stride=2, padding=1),),
        empty=[transposed((0, 8, 4, 4), 8, (3, 3))],
        bad=[
            (Sample(Random(1, 4, 3, 3), Random(2, 4, 1, 1)), ValueError, r"expected \[4, out_channels / groups,"),
            (Sample(Random(1, 4, 3, 3), Random(4, 2, 1, 1), Random(4)), ValueError, "shape of bias"),
            (transposed((1, 4, 3, 3), 2, (1, 1), stride=2, output_padding=2), ValueError, "less than the stride"),
            (transposed((1, 4, 3, 3), 2, (1, 1), padding=2), ValueError, "leave an output once it is cropped"),
            (transposed((1, 4, 3, 3), 2, (1, 1), padding="same"), TypeError, "padding is 'same'"),
        ],
        draw=lambda draw: draw_layer(draw, 2, round(draw.elements**0.25), is_transposed=True),
        lower_paths=PATHS,
    ),
    Case(
        F.conv_transpose1d,
        T.conv_transpose1d,
        small=transposed((2, 2, 3), 2, (2,), stride=2, padding=1, output_padding=1, dilation=2),
        samples=[
            transposed((2, 16, 10), 8, (4,), stride=2, padding=1),
            transposed((8, 7), 1, (20,), stride=10, padding=5),
        ],
        large=(transposed((4, 256, 300), 128, (16,), stride=8, padding=4),),
        empty=[transposed((0, 8, 4), 8, (3,))],
        bad=[(transposed((1, 4, 3), 2, (1,), output_padding=-1), ValueError, "output_padding is -1")],
        draw=lambda draw: draw_layer(draw, 1, round(draw.elements**0.25), is_transposed=True),
        lower_paths=PATHS,
    ),
]
