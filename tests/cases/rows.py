import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.spec import Case, Random, Sample

# In registers: within a warp, across several, and across a cluster. Staged: unaligned, and across a cluster.
ROW_SHAPES = [(2, 19, 768), (37, 8), (5, 64), (3, 2560), (5, 8200), (9, 33), (3, 2051), (3, 16402)]
LARGE_ROW_SHAPES = [
    (5, 1 << 20),
    (3, 1000003),
    (70, 131072),
    (300, 12288),
    (4096, 768),
    (700, 896),
    (3, 1152),
    (3, 3584),
    (300, 5120),
    (200, 8192),
    (150, 16384),
    (3, 70001),
]


def draw_rows(draw):
    """A norm of one or two values is nearly constant, so its gradient is rounding noise."""
    width = draw.size(3, min(draw.elements, 20000))
    return *draw.shape(0, 3, elements=2 * draw.elements // width), width


def norm_case(op, reference, has_bias, adds):
    def sample(shape, rank=1, affine=True, wide=False, shift=0.0, **options):
        tail = shape[-rank:]
        tensors = [Random(*shape, shift=shift), *[Random(*shape, wide=wide)] * adds]
        return Sample(*tensors, tail, *[Random(*tail, wide=wide)] * (affine * (1 + has_bias)), **options)

    def reference_with_options(*args, **options):
        x, rest = (args[0] + args[1], args[2:]) if adds else (args[0], args[1:])
        # Outside autocast, torch's CUDA kernels take no float32 weight beside a half input.
        widest = rest[1].dtype if len(rest) > 1 and not torch.is_autocast_enabled(x.device.type) else x.dtype
        y = reference(x.to(widest), *rest, **options)
        if widest != x.dtype:
            y = y.to(x.dtype)
        return (y, x) if adds else y

    def draw_sample(draw):
        shape = draw_rows(draw)
        rank = 2 if len(shape) > 1 and draw.chance(0.2) else 1
        return sample(shape, rank, affine=draw.chance(0.8), wide=draw.chance(0.3), eps=draw.choice([1e-5, 1e-2]))

    head = [Random(2, 4)] * (1 + adds)
    return Case(
        op,
        reference_with_options,
        small=sample((3, 6), eps=0.1),
        samples=[
            *map(sample, ROW_SHAPES),
            sample((3, 4, 10), rank=2),
            sample((6, 40), affine=False, eps=1e-3),
            sample((70, 200), wide=True),
            sample((4, 96), shift=30.0),
        ],
        empty=[sample((2, 0, 64))],
        bad=[
            (Sample(*head, (5,)), ValueError, r"shape of input is \(2, 4\); expected one that ends in \(5,\)"),
            (Sample(*head, 4), TypeError, "normalized_shape is 4; expected a sequence"),
            (Sample(*head, (4,), Random(3)), ValueError, r"shape of weight is \(3,\); expected \(4,\)"),
            (Sample(*head, (4,), Random(4, dtype=torch.float64)), TypeError, "dtype of weight is torch.float64"),
            (Sample(*head, (4,), out_dtype=torch.float64), TypeError, "out_dtype is torch.float64"),
            *[(Sample(*head, (4,), casting="t5"), ValueError, "casting is 't5'")] * (not has_bias),
        ],
        draw=draw_sample,
        large=tuple(map(sample, LARGE_ROW_SHAPES)),
        lower_paths=("sm80",),
    )


def draw_softmax(draw):
    shape = draw_rows(draw)
    return Sample(Random(*shape, scale=3), draw.choice([-1, draw.randrange(len(shape))]))


def softmax_case(op, reference):
    return Case(
        op,
        reference,
        small=Sample(Random(2, 5, 3), 1),
        samples=[
            *[Sample(Random(*shape, scale=3), -1) for shape in ROW_SHAPES],
            Sample(Random(4, 24, 5), dim=1),
            Sample(Random(4, 72), -1, dtype=torch.float64),
            Sample(Random(3, 1), -1),
            Sample(Random(), 0),
        ],
        empty=[Sample(Random(0, 8), -1), Sample(Random(3, 0), -1)],
        bad=[(Sample(Random(2, 3), 2), IndexError, "dim is 2; expected -2 to 1")],
        draw=draw_softmax,
        large=tuple(Sample(Random(*shape, scale=3), -1) for shape in LARGE_ROW_SHAPES),
        lower_paths=("sm80",),
    )


def llama_reference(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma_reference(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * (1 + weight.to(wide.dtype))).to(x.dtype)


def casting_case(casting, reference):
    def op(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight, 1e-6, casting=casting)

    def sample(*shape, wide=False):
        return Sample(Random(*shape), Random(shape[-1], wide=wide))

    op.__name__ = f"rms_norm_{casting}"
    return Case(
        op,
        reference,
        small=sample(3, 6),
        samples=[sample(2, 5, 3, 128), sample(9, 33), sample(7, 64, wide=True)],
        empty=[sample(0, 8)],
        bad=[],
        draw=lambda draw: sample(*draw_rows(draw), wide=draw.chance(0.3)),
    )


CASES = [
    norm_case(F.layer_norm, T.layer_norm, has_bias=True, adds=False),
    norm_case(F.rms_norm, T.rms_norm, has_bias=False, adds=False),
    norm_case(F.add_layer_norm, T.layer_norm, has_bias=True, adds=True),
    norm_case(F.add_rms_norm, T.rms_norm, has_bias=False, adds=True),
    casting_case("llama", llama_reference),
    casting_case("gemma", gemma_reference),
    softmax_case(F.softmax, T.softmax),
    softmax_case(F.log_softmax, T.log_softmax),
]
