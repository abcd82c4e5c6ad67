import math

import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.batch_norm import ACTIVATIONS, ChannelsLast
from tests.cases.draw import activations_for
from tests.cases.spec import Case, Random, Sample


def reference(x, groups, weight=None, bias=None, eps=1e-5, *, activation=None, out_dtype=None):
    """Rounds once, as the fused op does. torch's CPU kernel for channels-last tensors is the less accurate one."""
    wide = torch.promote_types(x.dtype, torch.float32)
    dtype = T.group_norm(x.new_ones(2, 1), 1).dtype if out_dtype is None else wide
    parameters = [None if tensor is None else tensor.to(wide) for tensor in (weight, bias)]
    if weight is None and bias is not None:  # torch's backward fails for a bias alone.
        parameters[0] = torch.ones_like(parameters[1].detach())
    z = T.group_norm(x.to(wide).contiguous(), groups, *parameters, eps)
    return (ACTIVATIONS[activation](z) if activation else z).to(dtype)


def sample(*shape, groups, order=ChannelsLast, affine=True, wide=False, shift=0.0, **options):
    parameters = [Random(shape[1], wide=wide) if affine else None] * 2
    return Sample(order(*shape, shift=shift), groups, *parameters, **options)


def draw_sample(draw):
    """Fewer than four values in a group are normalised to nearly the same, whatever they are."""
    batch, size, *rest = draw.shape(2, 5, elements=draw.elements // 6)
    groups = draw.choice([1, 2, 3, 4])
    shape = (batch, groups * (size + 3 * (size * math.prod(rest) < 4)), *rest)
    activation = draw.choice([None, *activations_for(math.prod(shape))])
    flags = {flag: draw.chance(0.6) for flag in ("affine", "wide")}
    return sample(*shape, groups=groups, order=Random, activation=activation, **flags)


def group_norm_unrounded(x, *args, **options):
    """As under autocast on CUDA."""
    return F.group_norm(x, *args, out_dtype=torch.promote_types(x.dtype, torch.float32), **options)


def unrounded_reference(*args, **options):
    return reference(*args, out_dtype=True, **options)


X = Random(2, 6, 4)

CASES = [
    Case(
        F.group_norm,
        reference,
        small=sample(2, 4, 2, 2, groups=2, activation="silu", eps=0.1),
        samples=[
            sample(3, 16, 5, 6, groups=4, activation="silu"),
            sample(2, 64, 19, 15, groups=32, wide=True, activation="relu"),  # several blocks for a sample
            sample(2, 6, 40, 56, groups=2, order=Random, activation="gelu"),
            sample(2, 6, 40, 56, groups=3, order=Random, wide=True, activation="silu"),  # whole vectors
            sample(3, 4, 8, 3, groups=2, order=Random),
            sample(3, 12, 30, 31, groups=3, order=Random),  # many planes, off alignment
            sample(7, 5, 7, groups=1, order=Random, activation="relu2"),
            sample(3, 20, 2, 3, 4, groups=20, affine=False),
            sample(9, 600, groups=2, activation="gelu_tanh"),  # more channels in a group than threads
            sample(2, 8, 12, 12, groups=2, shift=30.0),
        ],
        large=(
            sample(32, 256, 64, 64, groups=32, order=Random),
            sample(8, 320, 64, 64, groups=32, wide=True, activation="silu"),
            sample(1, 32, 513, 1025, groups=32, order=Random),
            sample(70001, 8, 3, groups=2, order=Random),
        ),
        empty=[sample(0, 8, 4, 4, groups=2, activation="relu")],
        bad=[
            (Sample(Random(3), 1), ValueError, r"shape of input is \(3,\)"),
            (Sample(Random(1, 3, 1), 3), ValueError, "more than one value for each group"),
            (Sample(X, 4), ValueError, "num_groups is 4; expected a divisor of the input's 6 channels"),
            (Sample(X, 2.0), TypeError, "num_groups is 2.0; expected an integer"),
            (Sample(X, 2, Random(4)), ValueError, r"shape of weight is \(4,\); expected \(6,\)"),
            (Sample(X, 2, Random(6, dtype=torch.float64)), TypeError, "dtype of weight"),
            (Sample(X, 2, activation="tanh"), ValueError, "activation is 'tanh'"),
            (Sample(X, 2, out_dtype=torch.float16), TypeError, "out_dtype is torch.float16"),
        ],
        draw=draw_sample,
    ),
    Case(
        group_norm_unrounded,
        unrounded_reference,
        small=sample(2, 4, 3, groups=2, order=Random),
        samples=[
            sample(3, 16, 5, 6, groups=4, wide=True),
            sample(2, 24, 9, 7, groups=3, wide=True, activation="silu"),
            sample(2, 6, 9, 7, groups=3, wide=True),
            sample(2, 6, 9, 8, groups=3, order=Random, wide=True, activation="silu"),
            sample(2, 6, 9, 7, groups=3, order=Random, wide=True, activation="gelu"),
        ],
        empty=[sample(0, 8, 4, 4, groups=2, wide=True)],
        bad=[],
        draw=draw_sample,
    ),
]
