import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.spec import FLOAT_DTYPES, INDEX_DTYPES, Case, Indices, Random, Sample


def rope_reference(x, cos, sin, interleaved=False, heads=None):
    pairs = cos.shape[-1]
    turned, rest = x[:, :, :heads, : 2 * pairs], x[:, :, :heads, 2 * pairs :]
    axis = -1 if interleaved else -2
    a, b = turned.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2).to(x.dtype)
    return torch.cat([torch.cat([turned, rest], -1), x[:, :, turned.shape[2] :]], 2)


def rope_sample(shape, table, wide=False, **options):
    return Sample(
        Random(*shape), Random(*table, constant=True, wide=wide), Random(*table, constant=True, wide=wide), **options
    )


def draw_rope(draw):
    size = draw.size(2, 256)
    batch, length, heads = draw.sizes(3, elements=4 * draw.elements // size)
    table = (*draw.choice([(), (1,), (batch,)]), length, draw.choice([size // 2, draw.size(1, size // 2)]))
    options = draw.some(interleaved=True, heads=draw.randint(1, heads), wide=True)
    return rope_sample((batch, length, heads, size), table, **options)


def draw_embedding(draw):
    width = draw.size(1, 1100)
    rows, ids = draw.size(1, draw.elements // width), draw.shape(0, 3, elements=draw.elements // width)
    options = draw.some(padding_idx=draw.randrange(-rows, rows), scale_grad_by_freq=True)
    return Sample(Indices(*ids, limit=rows, dtype=draw.choice(INDEX_DTYPES)), Random(rows, width), **options)


def draw_operands(draw):
    shape = draw.shape(0, 5)
    shapes = draw.sample([draw.choice([shape, draw.broadcastable(shape)]), draw.broadcastable(shape)], 2)
    return Sample(*[Random(*each, wide=draw.chance(0.2)) for each in shapes])


def arithmetic_case(op, reference):
    return Case(
        op,
        reference,
        small=Sample(Random(2, 1, 3), Random(4, 1)),
        samples=[
            Sample(Random(3, 9, 64), Random(9, 64)),
            Sample(Random(5, 33), Random(5, 33, wide=True)),
            Sample(Random(17, wide=True), Random(1200, 17)),
            Sample(Random(2, 1, 4, 1, 3), Random(5, 1, 6, 1)),
            Sample(Random(7, 300), Random(7, 1)),
            Sample(Random(40, 9), Random(wide=True)),
        ],
        empty=[Sample(Random(0, 8), Random(8)), Sample(Random(3, 1), Random(3, 0))],
        bad=[
            (
                Sample(Random(2, 3), Random(4)),
                ValueError,
                r"other is \(4,\); expected one that broadcasts with \(2, 3\)",
            ),
            (Sample(Random(3), Random(3, device="meta")), ValueError, "device of other is meta"),
        ],
        draw=draw_operands,
        large=(Sample(Random(16, 1024, 768), Random(768)),),
    )


CASES = [
    arithmetic_case(F.add, torch.add),
    arithmetic_case(F.mul, torch.mul),
    Case(
        F.cast,
        lambda x, dtype: x.to(dtype),
        small=Sample(Random(3, 5, dtype=torch.float32), torch.float64),
        samples=[Sample(Random(3, 5, 72), dtype) for dtype in FLOAT_DTYPES],
        empty=[Sample(Random(0, 8), torch.float16)],
        bad=[(Sample(Random(3), torch.int32), TypeError, "dtype is torch.int32; expected float16")],
        draw=lambda draw: Sample(Random(*draw.shape()), draw.choice(FLOAT_DTYPES)),
    ),
    Case(
        F.rope,
        rope_reference,
        small=rope_sample((2, 3, 2, 6), (2, 3, 2), interleaved=True, heads=1),
        samples=[
            rope_sample((2, 9, 3, 64), (9, 32), wide=True),
            rope_sample((2, 5, 4, 32), (2, 5, 16), interleaved=True, heads=3),
            rope_sample((1, 5, 2, 47), (1, 5, 11)),
            rope_sample((3, 2, 2, 45), (2, 13), interleaved=True),
        ],
        empty=[rope_sample((2, 0, 3, 8), (0, 4))],
        bad=[
            (rope_sample((2, 3, 8), (3, 4)), ValueError, r"shape of x is \(2, 3, 8\)"),
            (rope_sample((2, 3, 1, 8), (3, 8)), ValueError, "up to 4 pairs"),
            (rope_sample((2, 3, 1, 8), (4, 4)), ValueError, r"shape of cos is \(4, 4\)"),
            (
                Sample(Random(2, 3, 1, 8), Random(3, 4), Random(3, 4)),
                ValueError,
                "cos is a tensor that requires a gradient",
            ),
        ],
        draw=draw_rope,
    ),
    Case(
        F.embedding,
        T.embedding,
        small=Sample(Indices(2, 5, limit=4), Random(6, 3)),
        samples=[
            Sample(Indices(3, 20, limit=50), Random(50, 64)),
            Sample(Indices(2500, limit=7, dtype=torch.int32), Random(9, 5), padding_idx=-6),
            Sample(Indices(40, limit=5), Random(5, 300), scale_grad_by_freq=True),
            Sample(Indices(limit=5), Random(5, 8)),
        ],
        empty=[Sample(Indices(2, 0, limit=5), Random(5, 8))],
        bad=[
            (Sample(Random(3), Random(5, 8)), TypeError, "dtype of input is torch.float32; expected int64 or int32"),
            (
                Sample(Indices(3, limit=5), Random(5, 8), padding_idx=5),
                ValueError,
                "padding_idx is 5; expected -5 to 4",
            ),
            (Sample(Indices(3, limit=5), Random(5, 8), max_norm=1.0), NotImplementedError, "max_norm"),
            (Sample(Indices(3, limit=5), Random(5, 8), sparse=True), NotImplementedError, "sparse"),
        ],
        draw=draw_embedding,
        large=(Sample(Indices(70000, limit=50257), Random(50257, 40)),),
    ),
]
