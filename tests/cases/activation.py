import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.spec import Case, Indices, Random, Sample


def with_bias(reference):
    return lambda x, *args, bias=None, **options: reference(
        x if bias is None else x + bias.to(x.dtype), *args, **options
    )


def hardsigmoid(x):
    """In float64, torch's own two functions are only as good as 1/6 in float32."""
    return T.relu6(x + 3) / 6 if x.dtype == torch.float64 else T.hardsigmoid(x)


def hardswish(x):
    return x * hardsigmoid(x) if x.dtype == torch.float64 else T.hardswish(x)


def relu2(x):
    return T.relu(x) * T.relu(x)


def activation_case(name, bad=(), **options):
    # A biased sum is rounded by torch and not by us, so near a kink the two slopes would differ by a whole step.
    clear_of_kinks = {"scale": 0.1, "shift": 0.7}

    def draw_sample(draw):
        shape, chosen = draw.shape(), draw.some(**options)
        if draw.chance(0.7):
            return Sample(Random(*shape, scale=3), **chosen)
        bias = Random(*draw.broadcastable(shape), **clear_of_kinks)
        return Sample(Random(*shape, **clear_of_kinks), bias=bias, **chosen)

    return Case(
        getattr(F, name),
        with_bias({"hardsigmoid": hardsigmoid, "hardswish": hardswish, "relu2": relu2}.get(name) or getattr(T, name)),
        small=Sample(Random(3, 5, scale=3), bias=Random(5), **options),
        samples=[
            Sample(Random(2, 7, 128, scale=3)),
            Sample(Random(4099, scale=3), **options),
            Sample(Random(2, 3, 2, 5, scale=50 if name == "relu2" else 100), **options),
            Sample(Random(9, 40, **clear_of_kinks), bias=Random(40, **clear_of_kinks), **options),
        ],
        empty=[Sample(Random(2, 0, 8), bias=Random(8))],
        bad=[
            (Sample(Indices(3, limit=5)), TypeError, "dtype of input is torch.int64; expected float16"),
            (Sample([1.0]), TypeError, "input is of type list; expected a tensor"),
            (
                Sample(Random(3), bias=Random(2, 3)),
                ValueError,
                r"bias is \(2, 3\); expected one that broadcasts to \(3,\)",
            ),
            *bad,
        ],
        draw=draw_sample,
    )


def in_place_case(name, **options):
    def on_a_view(module):
        function = getattr(module, name)

        def op(x):
            whole = x * 2
            function(whole[1:], inplace=True, **options)
            return whole

        op.__name__ = f"{name}_in_place"
        return op

    return Case(
        on_a_view(F),
        on_a_view(T),
        small=Sample(Random(3, 5)),
        samples=[Sample(Random(3, 7, 64))],
        empty=[Sample(Random(2, 0))],
        bad=[],
        draw=lambda draw: Sample(Random(*draw.shape(1))),
    )


def gated_cases(op, activation, **options):
    def reference(gate, up=None, **options):
        gate, up = gate.tensor_split(2, -1) if up is None else (gate, up)
        return activation(gate, **options) * up

    def packed(x, **options):
        return op(x, **options)

    def draw_packed(draw):
        *rows, width = draw.shape(1)
        return Sample(Random(*rows, 2 * width, scale=3), **draw.some(**options))

    packed.__name__ = f"{op.__name__}_packed"
    return [
        Case(
            op,
            reference,
            small=Sample(Random(3, 5), Random(3, 5), **options),
            samples=[
                Sample(Random(2, 7, 128, scale=3), Random(2, 7, 128)),
                Sample(Random(4099), Random(4099), **options),
            ],
            empty=[Sample(Random(0, 8), Random(0, 8))],
            bad=[
                (Sample(Random(2, 3), Random(3)), ValueError, r"shape of up is \(3,\); expected \(2, 3\)"),
                (Sample(Random(3), Random(3, dtype=torch.float16)), TypeError, "dtype of up is torch.float16"),
                (Sample(Random(2, 3)), ValueError, "expected an even last dimension"),
            ],
            draw=lambda draw: Sample(*[Random(*draw.shape(1), scale=3)] * 2, **draw.some(**options)),
        ),
        Case(
            packed,
            reference,
            small=Sample(Random(3, 6), **options),
            samples=[Sample(Random(2, 7, 128, scale=3)), Sample(Random(5, 74), **options)],
            empty=[Sample(Random(0, 8)), Sample(Random(3, 0))],
            bad=[],
            draw=draw_packed,
        ),
    ]


BAD_IN_PLACE = [
    (Sample(Random(3), inplace=True), RuntimeError, "input is a leaf that requires a gradient"),
    (Sample(Random(3), inplace=True, bias=Random(3)), ValueError, "inplace is True; expected False"),
]
BAD_APPROXIMATION = (Sample(Random(3), approximate="fast"), ValueError, "'fast'; expected one of 'none', 'tanh'")

CASES = [
    *map(activation_case, ["relu2", "relu6", "silu", "mish", "sigmoid", "tanh", "hardswish", "hardsigmoid"]),
    activation_case("relu", BAD_IN_PLACE),
    activation_case("leaky_relu", negative_slope=-0.2),
    activation_case("elu", alpha=1.5),
    activation_case("gelu", [BAD_APPROXIMATION], approximate="tanh"),
    activation_case("softplus", [(Sample(Random(3), beta=0), ValueError, "beta is 0")], beta=2.0, threshold=15.0),
    in_place_case("relu"),
    in_place_case("silu"),
    *gated_cases(F.swiglu, T.silu),
    *gated_cases(F.geglu, T.gelu, approximate="tanh"),
]
