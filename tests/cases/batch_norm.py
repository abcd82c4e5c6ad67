"""Training cases have no running statistics, since no case may change its inputs: see ops/test_batch_norm.py."""

import math
from functools import partial

import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.activation import relu2
from tests.cases.draw import activations_for
from tests.cases.spec import Case, Random, Sample

ACTIVATIONS = {
    "relu": T.relu,
    "relu2": relu2,
    "gelu": T.gelu,
    "gelu_tanh": partial(T.gelu, approximate="tanh"),
    "silu": T.silu,
}


class ChannelsLast(Random):
    def make(self, dtype, device):
        x = super().make(dtype, device).detach()
        return x.movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(not self.constant)


def reference(x, running_mean, running_var, weight=None, bias=None, *options, residual=None, activation=None, **more):
    """Rounds once, as the fused op does. Rounding before ReLU would move its kink, and so loosen the test."""
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    wide = torch.promote_types(x.dtype, torch.float32)
    tensors = [None if tensor is None else tensor.to(wide) for tensor in (x, running_mean, running_var, weight, bias)]
    z = T.batch_norm(*tensors, *options, **more)
    z = z if residual is None else z + residual
    return (ACTIVATIONS[activation](z) if activation else z).to(dtype)


def sample(*shape, order=ChannelsLast, training=True, affine=True, wide=False, adds=False, shift=0.0, **options):
    channels = shape[1]
    running = [
        Random(channels, constant=True, wide=wide),
        Random(channels, scale=0.2, shift=2, constant=True, wide=wide),
    ]
    parameters = [Random(channels, wide=wide) if affine else None] * 2
    if adds:
        options["residual"] = order(*shape)
    return Sample(order(*shape, shift=shift), *([None] * 2 if training else running), *parameters, training, **options)


def draw_sample(draw, training):
    """Fewer than four values in a channel are normalised to nearly the same, whatever they are."""
    batch, *rest = draw.shape(2, 5, elements=draw.elements // 2)
    shape = (batch + 3 * (training and batch * math.prod(rest[1:]) < 4), *rest)
    activation = draw.choice([None, *activations_for(math.prod(shape))])
    flags = {flag: draw.chance(0.6) for flag in ("affine", "wide", "adds")}
    return sample(*shape, order=Random, training=training, activation=activation, **flags)


def batch_norm_eval(*args, **kwargs):
    return F.batch_norm(*args, **kwargs)


X, STATISTIC = Random(2, 3, 4), Random(3, constant=True)

CASES = [
    Case(
        F.batch_norm,
        reference,
        small=sample(2, 2, 2, 2, adds=True, activation="silu", eps=0.1),
        samples=[
            sample(3, 16, 5, 6, adds=True, activation="relu"),
            sample(5, 64, 9, 15, wide=True, activation="relu"),  # several blocks, and several loads in each thread
            sample(2, 3, 40, 56, order=Random, adds=True, activation="gelu"),
            sample(7, 5, 7, order=Random, activation="relu"),
            sample(5, 3, 24, 23, order=Random, adds=True, activation="relu"),  # planes of whole vectors
            sample(3, 2, 8, order=Random, activation="silu"),
            sample(3, 24, 2, 3, 4, affine=False, adds=True),
            sample(90, 19, activation="gelu_tanh"),
            sample(20, 536, 1, 1, order=Random, activation="silu"),  # tiles of unequal width
            sample(6, 8, 12, 12, shift=30.0),
        ],
        large=(
            sample(32, 256, 56, 56, wide=True, adds=True),
            sample(64, 144, 28, 28, activation="silu"),
            sample(64, 2048, 7, 7, order=Random, adds=True, activation="gelu"),
            sample(4, 3, 500, 501, order=Random),
            sample(70001, 10),
            sample(16, 70001),
        ),
        empty=[sample(0, 8, 4, 4, adds=True, activation="relu"), sample(2, 3, 0, order=Random)],
        bad=[
            (Sample(Random(3), None, None, training=True), ValueError, r"shape of input is \(3,\)"),
            (Sample(Random(1, 3, 1), None, None, training=True), ValueError, "more than one value for each channel"),
            (Sample(X, None, None), ValueError, "running_mean is None; expected a tensor"),
            (Sample(X, STATISTIC, None, training=True), ValueError, "running_var is None"),
            (Sample(X, Random(3), STATISTIC), ValueError, "running_mean is a tensor that requires a gradient"),
            (Sample(X, STATISTIC, STATISTIC, Random(4)), ValueError, r"shape of weight is \(4,\); expected \(3,\)"),
            (Sample(X, STATISTIC, STATISTIC, Random(3, dtype=torch.float64)), TypeError, "dtype of weight"),
            (Sample(X, STATISTIC, STATISTIC, residual=Random(3, 4)), ValueError, "shape of residual"),
            (Sample(X, STATISTIC, STATISTIC, activation="tanh"), ValueError, "activation is 'tanh'"),
            (Sample(X, None, None, training=True, eps=0.0), ValueError, "eps is 0.0; expected a positive"),
            (Sample(X, None, None, training=True, momentum=None), TypeError, "momentum is None"),
        ],
        draw=partial(draw_sample, training=True),
    ),
    Case(
        batch_norm_eval,
        reference,
        small=sample(1, 2, 3, order=Random, training=False, adds=True, activation="relu", eps=0.1),
        samples=[
            sample(2, 16, 5, 5, training=False),
            sample(2, 16, 5, 5, order=Random, training=False, wide=True, activation="relu"),
            sample(1, 10, training=False, affine=False, adds=True, activation="silu"),
        ],
        empty=[sample(0, 8, 4, 4, training=False)],
        bad=[],
        draw=partial(draw_sample, training=False),
    ),
]
