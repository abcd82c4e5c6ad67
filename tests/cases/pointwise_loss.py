import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.spec import REDUCTIONS, Case, Random, Sample


def positive(*shape):
    return Random(*shape, scale=0.1, shift=1.0, constant=True)


def pair(*shape, **options):
    return Sample(Random(*shape, scale=2), Random(*shape, scale=0.15, shift=0.5), **options)


def pointwise_case(name, options, more, bad):
    """`options` makes every option for a shape."""

    def draw_sample(draw):
        reduction = draw.choice(REDUCTIONS)
        shape = draw.shape(elements=2048 if reduction == "sum" else None)  # within float16
        return pair(*shape, reduction=reduction, **(draw.some(**options(*shape)) if len(shape) == 2 else {}))

    return Case(
        getattr(F, name),
        getattr(T, name),
        small=pair(3, 5, **options(3, 5)),
        samples=[
            pair(3, 9, 64, reduction="none"),
            *more,
            pair(40001),
            pair(7, 33, reduction="sum"),
            pair(5, 24, **options(5, 24)),
            pair(5, 11, reduction="none", **options(5, 11)),
            pair(),
        ],
        empty=[pair(0, 8, reduction=reduction) for reduction in ("mean", "sum", "none")],
        bad=[
            (Sample(Random(2, 3), Random(4)), ValueError, r"shape of target is \(4,\)"),
            (Sample(Random(3), Random(3, dtype=torch.float64)), TypeError, "dtype of target is torch.float64"),
            (pair(3, reduction="max"), ValueError, "reduction is 'max'"),
            *bad,
        ],
        draw=draw_sample,
        large=(pair(3000, 3001),),
    )


BROADCAST = [Sample(Random(6, 1), Random(9))]
LEARNED_WEIGHT = (pair(3, weight=Random(3)), ValueError, "weight is a tensor that requires a gradient")

CASES = [
    pointwise_case("mse_loss", lambda *shape: {"weight": positive(*shape)}, BROADCAST, [LEARNED_WEIGHT]),
    pointwise_case("l1_loss", lambda *shape: {"weight": positive(*shape)}, BROADCAST, [LEARNED_WEIGHT]),
    pointwise_case(
        "smooth_l1_loss", lambda *_: {"beta": 0.5}, BROADCAST, [(pair(3, beta=-1.0), ValueError, "beta is -1.0")]
    ),
    pointwise_case(
        "binary_cross_entropy_with_logits",
        lambda rows, cols: {"weight": positive(rows, 1), "pos_weight": positive(cols)},
        [],
        [LEARNED_WEIGHT, (pair(3, pos_weight=positive(4)), ValueError, r"shape of pos_weight is \(4,\)")],
    ),
]
