import torch

from fastops import functional as F
from tests.cases.offsets import Offsets
from tests.cases.spec import INDEX_DTYPES, Case, Random, Sample


class Positive(Random):
    def make(self, dtype, device):
        return super().make(dtype, device).detach().abs().requires_grad_()


def blend(density, color, step, distance=None):
    if distance is None:
        distance = step.cumsum(-1) - step / 2
    passing = torch.exp(-density * step)
    light = torch.cat([passing.new_ones(*passing.shape[:-1], 1), passing], -1).cumprod(-1)[..., :-1]
    weights = light * -torch.expm1(-density * step)
    return (weights[..., None] * color).sum(-2), (weights * distance).sum(-1), weights.sum(-1), weights


def reference(density, color, step, *, distance=None, offsets=None):
    inputs = [x for x in (density, color, step, distance) if x is not None]
    if torch.is_autocast_enabled(density.device.type):
        inputs = [x.float() for x in inputs]
    if offsets is None:
        return blend(*inputs)
    rays = zip(*[x.split(offsets.diff().tolist()) for x in inputs], strict=True)
    *of_rays, weights = zip(*[blend(*ray) for ray in rays], strict=True)
    return *map(torch.stack, of_rays), torch.cat(weights)


def sample(*shape, channels=3, distance=False, step=None, **options):
    if distance:
        options["distance"] = Positive(*shape)
    steps = Positive(*shape, scale=step or 3 / max(shape[-1], 1))
    return Sample(Positive(*shape), Random(*shape, channels), steps, **options)


def packed(*sizes, dtype=torch.int64, **options):
    return sample(sum(sizes), step=0.05, offsets=Offsets(*sizes, dtype=dtype), **options)


def draw_sample(draw):
    options, elements = {"channels": draw.randint(1, 9), "distance": draw.chance()}, draw.elements // 4
    if draw.chance(0.6):
        return sample(*draw.shape(1, 3, elements=elements), **options)
    lengths = draw.spans(draw.randint(1, 8), draw.size(1, min(elements, 1000)))
    return packed(*lengths, dtype=draw.choice(INDEX_DTYPES), **options)


CASES = [
    Case(
        F.volume_render,
        reference,
        small=packed(3, 0, 2, channels=2, distance=True),
        samples=[
            sample(2, 5, 72),
            sample(5, 32, channels=9, distance=True),
            packed(0, 33, 1, 0, 95, 31, 64, 0, channels=4),
            packed(40, 7, 0, 65, dtype=torch.int32, distance=True),
            sample(3, 700, channels=1),
            sample(6, 1),
        ],
        empty=[sample(0, 8), sample(3, 0), sample(2, 5, channels=0), packed(0, 0)],
        bad=[
            (Sample(Random(2, 4), Random(2, 4), Random(2, 4)), ValueError, r"color is \(2, 4\)"),
            (Sample(Random(2, 4), Random(2, 4, 3), Random(4)), ValueError, r"step is \(4,\)"),
            (Sample(Random(2, 4), Random(2, 4, 3), 0.1), TypeError, "step is of type float"),
            (Sample(Random(4), Random(4, 3, dtype=torch.half), Random(4)), TypeError, "dtype of color"),
            (sample(2, 4, offsets=Offsets(4, 4)), ValueError, r"\[samples\] with offsets"),
            (sample(4, offsets=Offsets()), ValueError, "at least one span"),
            (sample(4, offsets=Random(2)), TypeError, "int64 or int32"),
        ],
        draw=draw_sample,
        large=(sample(4099, 192), sample(9, 20000, distance=True), packed(*range(300))),
    )
]
