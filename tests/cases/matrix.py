from functools import partial

import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.activation import relu2
from tests.cases.draw import activations_for
from tests.cases.spec import Case, Random, Sample

PATHS = ("sm80", "simt")
ACTIVATIONS = {
    None: lambda x: x,
    "relu": T.relu,
    "gelu": T.gelu,
    "relu2": relu2,
    "gelu_tanh": partial(T.gelu, approximate="tanh"),
    "silu": T.silu,
}


def plus(y, residual):
    return y if residual is None else y + residual


def linear_reference(x, weight, bias=None, activation=None, residual=None):
    return plus(ACTIVATIONS[activation](T.linear(x, weight, bias)), residual)


def mlp_reference(x, w1, b1, w2, b2, activation="gelu_tanh", residual=None):
    return linear_reference(linear_reference(x, w1, b1, activation), w2, b2, residual=residual)


def gated_mlp_reference(x, gate, up, down, activation="silu", residual=None):
    return plus(T.linear(linear_reference(x, gate, None, activation) * T.linear(x, up), down), residual)


def weight(rows, cols):
    return Random(rows, cols, scale=max(cols, 1) ** -0.5)


def layer(rows, n, k, bias=True, **options):
    return Sample(Random(*rows, k), weight(n, k), Random(n) if bias else None, **options)


def two_layers(rows, width, hidden, bias=True, **options):
    b1, b2 = (Random(hidden), Random(width)) if bias else (None, None)
    return Sample(Random(*rows, width), weight(hidden, width), b1, weight(width, hidden), b2, **options)


def gated_layers(rows, width, hidden, **options):
    return Sample(Random(*rows, width), weight(hidden, width), weight(hidden, width), weight(width, hidden), **options)


def product(a, b):
    return Sample(Random(*a), Random(*b))


def draw_layers(make, draw):
    count, n, k = draw.product_sizes()
    rows = draw.split(count)
    residual = Random(*rows, n, wide=draw.chance(0.3))
    activation = draw.choice(activations_for(count * max(n, k)))
    options = draw.some(activation=activation, residual=residual, **({} if make is gated_layers else {"bias": False}))
    return make(rows, n, k, **options)


def draw_product(draw):
    batch = draw.choice([(), (), (3,), (2, 2)])
    m, n, k = draw.product_sizes()
    a, b = (*draw.broadcastable(batch), m, k), (*draw.broadcastable(batch), k, n)
    return product((k,) if draw.chance(0.15) else a, (k,) if draw.chance(0.15) else b)


CASES = [
    Case(
        F.linear,
        linear_reference,
        small=layer((2, 2), 3, 5, activation="gelu", residual=Random(2, 2, 3)),
        samples=[
            layer((2, 36), 40, 24),
            layer((260,), 200, 136, bias=False),
            layer((33,), 101, 37, residual=Random(33, 101)),
            layer((70,), 72, 64, residual=Random(70, 72, wide=True)),
            layer((), 9, 16),
            layer((1,), 1, 1),
            *[layer((50,), 88, 32, activation=name) for name in ACTIVATIONS if name],
            Sample(Random(3, 8), Random(8)),
            Sample(Random(3, 8), Random(5, 8), Random(1)),
        ],
        empty=[layer((2, 0), 8, 16), layer((3,), 0, 16), layer((3,), 8, 0)],
        bad=[
            (
                Sample(Random(2, 3), Random(4, 5)),
                ValueError,
                r"shape of weight is \(4, 5\); expected \[out_features, 3\]",
            ),
            (Sample(Random(2, 3), Random(4, 3), Random(3)), ValueError, r"shape of bias is \(3,\); expected \(4,\)"),
            (Sample(Random(2, 3), Random(4, 3, dtype=torch.float16)), TypeError, "dtype of weight is torch.float16"),
            (Sample(Random(2, 3), None), TypeError, "weight is"),
            (layer((2,), 4, 3, activation="swish"), ValueError, "activation is 'swish'"),
            (layer((2,), 4, 3, residual=Random(4)), ValueError, r"shape of residual is \(4,\); expected \(2, 4\)"),
            (layer((2,), 4, 3, out_dtype=torch.float16), TypeError, "out_dtype is torch.float16"),
        ],
        draw=partial(draw_layers, layer),
        large=(layer((4096,), 2304, 768), layer((16,), 4096, 4096), layer((512,), 50257, 64), layer((9000,), 16, 1024)),
        lower_paths=PATHS,
    ),
    Case(
        F.matmul,
        torch.matmul,
        small=product((2, 1, 2, 3), (3, 3, 2)),
        samples=[
            product((3, 40, 24), (3, 24, 56)),
            product((70, 45), (45, 31)),
            product((2, 9, 16), (16, 8)),
            product((9, 16), (3, 16, 8)),
            product((2, 1, 5, 7), (1, 3, 7, 6)),
            product((2, 1, 2, 4, 8), (1, 3, 1, 8, 8)),
            product((300,), (300,)),
            product((20, 32), (32,)),
            product((32,), (2, 32, 20)),
        ],
        empty=[product((0, 3, 8), (0, 8, 8)), product((2, 3, 0), (2, 0, 8))],
        bad=[
            (product((2, 3), (4, 5)), ValueError, r"shape of b is \(4, 5\); expected an inner size of 3"),
            (product((2, 2, 3), (3, 3, 5)), ValueError, r"batch of b is \(3,\)"),
            (product((), (3,)), ValueError, "at least one dimension"),
        ],
        draw=draw_product,
        large=(product((70000, 2, 8), (70000, 8, 8)), product((4, 6, 300, 64), (4, 6, 64, 300))),
        lower_paths=PATHS,
    ),
    Case(
        F.mlp,
        mlp_reference,
        small=two_layers((2, 2), 3, 5, residual=Random(2, 2, 3)),
        samples=[
            two_layers((2, 70), 48, 200),
            two_layers((21,), 13, 35, bias=False, activation="gelu", residual=Random(21, 13, wide=True)),
        ],
        empty=[two_layers((0,), 8, 16)],
        bad=[(Sample(Random(2, 3), Random(4, 3), None, Random(3, 5), None), ValueError, r"shape of w2 is \(3, 5\)")],
        draw=partial(draw_layers, two_layers),
        large=(two_layers((4096,), 768, 3072),),
        lower_paths=PATHS,
    ),
    Case(
        F.gated_mlp,
        gated_mlp_reference,
        small=gated_layers((2, 2), 3, 4, residual=Random(2, 2, 3)),
        samples=[gated_layers((2, 70), 48, 200), gated_layers((21,), 13, 35, activation="gelu_tanh")],
        empty=[gated_layers((0,), 8, 16)],
        bad=[
            (Sample(Random(2, 3), Random(4, 3), Random(5, 3), Random(3, 4)), ValueError, r"shape of w_up is \(5, 3\)")
        ],
        draw=partial(draw_layers, gated_layers),
        large=(gated_layers((2048,), 1024, 2816),),
        lower_paths=PATHS,
    ),
]
