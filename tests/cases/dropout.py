import math
import struct

import torch

from fastops import functional as F
from tests.cases.spec import Case, Indices, Random, Sample


def philox(key, counter):
    """Philox4x32-10 on Python's integers, as 16 bytes."""
    (a, b, c, d), keys = struct.unpack("<4I", counter.to_bytes(16, "little")), [key % 2**32, key >> 32]
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return struct.pack("<4I", a, b, c, d)


def dropout_case(op, mask_shape_of, shapes, bad=()):
    def reference(x, p, seed):
        shape = mask_shape_of(x.shape)
        count = math.prod(shape)
        stream = b"".join(philox(int(seed), counter) for counter in range(count // 8 + 1))
        draws = torch.tensor(struct.unpack_from(f"<{count}H", stream), device=x.device).view(shape)
        return x * (draws >= round(p * 2**16)) / (1 - p if p < 1 else 1)

    def sample(shape, p):
        return Sample(Random(*shape), p, seed=Indices(1, limit=2**62))

    def draw_sample(draw):
        # The reference is slow, and the mask of a channels-last tensor follows its memory rather than its indices.
        ranks = (2, 5) if op is F.dropout2d else (0, 3)
        return sample(draw.shape(*ranks, elements=min(draw.elements, 1 << 14)), draw.choice([0.1, 0.5, 0.9]))

    return Case(
        op,
        reference,
        small=sample((2, 5, 3), 0.4),
        samples=[*[sample(shape, 0.3) for shape in shapes], sample((2, 3, 2), 1.0)],
        empty=[sample((2, 0, 4), 0.5)],
        bad=[
            (sample((2, 3), 1.5), ValueError, "p is 1.5; expected 0 to 1"),
            (Sample(Random(2, 3), seed=Indices(2, limit=5)), ValueError, "expected one int64"),
            *bad,
        ],
        draw=draw_sample,
    )


CASES = [
    dropout_case(F.dropout, lambda shape: shape, [(2, 7, 64), (4099,), (2, 3, 4, 5)]),
    dropout_case(
        F.dropout2d,
        lambda shape: (*shape[:2], *[1] * (len(shape) - 2)),
        [(3, 10, 4, 8), (5, 7, 3)],
        [(Sample(Random(3)), ValueError, r"shape of input is \(3,\)")],
    ),
]
