from torch.nn import functional as T

from fastops import functional as F
from tests.cases.batch_norm import ChannelsLast
from tests.cases.spec import Case, Random, Sample


def on_contiguous(reference):
    """torch's channels-last kernels have had faults of their own."""
    return lambda x, *args, **kwargs: reference(x.contiguous(), *args, **kwargs)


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
    ),
]
