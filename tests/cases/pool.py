import math
from functools import partial

from torch.nn import functional as T

from fastops import functional as F
from tests.cases.batch_norm import ChannelsLast
from tests.cases.spec import Case, Random, Sample


def on_contiguous(reference):
    """torch's channels-last kernels have had faults of their own."""
    return lambda x, *args, **kwargs: reference(x.contiguous(), *args, **kwargs)


def draw_options(draw, name):
    def pair(least, most):
        return draw.randint(least, most), draw.randint(least, most)

    if name == "adaptive_avg_pool2d":
        return {"output_size": pair(1, 13)}
    kernel = pair(1, 5)
    options = {
        "kernel_size": kernel,
        "stride": draw.choice([None, pair(1, 4), pair(1, 4)]),
        "padding": tuple(draw.randint(0, side // 2) for side in kernel),
        "ceil_mode": draw.random() < 0.5,
    }
    if name == "max_pool2d":
        return {**options, "dilation": draw.choice([1, pair(1, 3)])}
    return {**options, "count_include_pad": draw.random() < 0.5, "divisor_override": draw.choice([None, None, -7])}


def draw_sample(name, draw):
    options = draw_options(draw, name)
    kernel, dilation = options.get("kernel_size", (1, 1)), options.get("dilation", 1)
    steps = (dilation, dilation) if isinstance(dilation, int) else dilation
    plane = [step * (side - 1) + draw.size(1, 20) for side, step in zip(kernel, steps, strict=True)]
    planes = draw.shape(1, 2, elements=max(4 * draw.elements // math.prod(plane), 1))
    return Sample(Random(*planes, *plane), **options)


X = Random(1, 2, 4, 4)
BAD_INPUTS = [
    (Sample(Random(4, 4), 2), ValueError, r"shape of input is \(4, 4\)"),
    (Sample(Random(1, 0, 4, 4), 2), ValueError, "only batch may be 0"),
    (Sample(X, 2.0), TypeError, "size is 2.0; expected one or two integers"),
    (Sample(X, (2, 2, 2)), TypeError, r"size is \(2, 2, 2\)"),
    (Sample(X, -1), ValueError, "size is -1; expected integers from"),
]
BAD_WINDOWS = [
    *BAD_INPUTS,
    (Sample(X, 2, 0), ValueError, "stride is 0"),
    (Sample(X, 3, padding=2), ValueError, "padding is 2; expected at most half"),
    (Sample(X, (2, 5)), ValueError, r"plane is \(4, 4\); expected room for a window of \(2, 5\)"),
]

CASES = [
    Case(
        F.max_pool2d,
        on_contiguous(T.max_pool2d),
        small=Sample(ChannelsLast(1, 2, 4, 5), (3, 2), (2, 1), (1, 0), (1, 2), True),
        samples=[
            Sample(ChannelsLast(2, 16, 9, 10), 3, 2, 1),
            Sample(Random(3, 7, 6), 2),
            Sample(ChannelsLast(1, 8, 17, 18), 16, 1),  # the largest window that a byte numbers
            Sample(ChannelsLast(1, 8, 19, 18), (17, 16), 2),
        ],
        large=(Sample(ChannelsLast(32, 64, 112, 112), 3, 2, 1), Sample(Random(300, 256, 9, 9), 2, ceil_mode=True)),
        empty=[Sample(Random(0, 8, 4, 4), 2)],
        bad=[*BAD_WINDOWS, (Sample(X, 2, dilation=4), ValueError, r"room for a window of \(5, 5\)")],
        draw=partial(draw_sample, "max_pool2d"),
    ),
    Case(
        F.avg_pool2d,
        on_contiguous(T.avg_pool2d),
        small=Sample(ChannelsLast(1, 2, 4, 5), (3, 2), (2, 1), (1, 0), True, False),
        samples=[
            Sample(ChannelsLast(2, 16, 9, 10), 3, 2, 1, ceil_mode=True),
            Sample(Random(3, 7, 11), (2, 5), divisor_override=3),
        ],
        large=(Sample(ChannelsLast(32, 64, 56, 56), 3, 1, 1), Sample(Random(300, 256, 9, 9), 2)),
        empty=[Sample(Random(0, 8, 4, 4), 2)],
        bad=[*BAD_WINDOWS, (Sample(X, 2, divisor_override=0), ValueError, "divisor_override is 0")],
        draw=partial(draw_sample, "avg_pool2d"),
    ),
    Case(
        F.adaptive_avg_pool2d,
        on_contiguous(T.adaptive_avg_pool2d),
        small=Sample(ChannelsLast(1, 2, 5, 3), (3, 4)),
        samples=[
            Sample(ChannelsLast(2, 16, 9, 10), (4, 7)),
            Sample(ChannelsLast(2, 16, 7, 7), 1),
            Sample(Random(3, 7, 6), (None, 2)),
        ],
        large=(Sample(ChannelsLast(32, 512, 13, 13), 6), Sample(ChannelsLast(256, 2048, 7, 7), 1)),
        empty=[Sample(Random(0, 8, 4, 4), 2)],
        bad=BAD_INPUTS,
        draw=partial(draw_sample, "adaptive_avg_pool2d"),
    ),
]
