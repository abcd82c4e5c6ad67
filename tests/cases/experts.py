import itertools

import torch
from torch.nn.functional import linear

from fastops import functional as F
from tests.cases.draw import activations_for
from tests.cases.matrix import ACTIVATIONS
from tests.cases.offsets import Offsets
from tests.cases.spec import INDEX_DTYPES, Case, Indices, Random, Sample


class Ends(Offsets):
    def __init__(self, *sizes, dtype=torch.int32):
        super().__init__(*sizes, dtype=dtype)

    def make(self, dtype, device):
        return super().make(dtype, device)[1:].clone()


class Transposed(Random):
    """Its last two dimensions lie the other way round."""

    def make(self, dtype, device):
        x = super().make(dtype, device)
        return x.detach().mT.contiguous().mT.requires_grad_(x.requires_grad)


def grouped_mm_reference(a, b, *, offs=None, bias=None, out_dtype=None):
    if out_dtype and a.dtype != torch.float64:
        a, b = a.to(out_dtype), b.to(out_dtype)
    with torch.autocast(a.device.type, enabled=False):
        if offs is None:
            return a @ b
        if a.dim() == 3:
            return grouped_mm_reference(b.mT, a.mT, offs=offs).mT
        spans = list(itertools.pairwise([0, *offs.tolist()]))
        if b.dim() == 2:
            return torch.stack([a[:, begin:end] @ b[begin:end] for begin, end in spans])
        biases = [None] * len(b) if bias is None else bias.expand(len(b), -1).to(a.dtype)
        parts = [linear(a[slice(*span)], w.T, each) for span, w, each in zip(spans, b, biases, strict=True)]
        return torch.cat([*parts, a.new_zeros(len(a) - spans[-1][1], b.shape[2])])


def by_rows(sizes, k, n, *, rest=0, kind=Transposed, bias=None):
    options = {"bias": Random(*bias)} if bias else {}
    return Sample(Random(sum(sizes) + rest, k), kind(len(sizes), k, n), offs=Ends(*sizes), **options)


def by_depth(sizes, m, n, *, rest=0, kind=Transposed):
    return Sample(kind(m, sum(sizes) + rest), Random(sum(sizes) + rest, n), offs=Ends(*sizes))


def by_columns(sizes, m, k, *, rest=0):
    return Sample(Random(len(sizes), m, k), Random(k, sum(sizes) + rest), offs=Ends(*sizes))


def draw_grouped_mm(draw):
    total, k, n = draw.product_sizes(most=700)
    sizes, rest = draw.spans(draw.size(1, 6), total), draw.choice([0, 0, 5])
    kind, form = draw.choice([Random, Transposed]), draw.randrange(5)
    if form == 0:
        return by_depth(sizes, k, n, rest=rest, kind=kind)
    if form == 1:
        return by_columns(sizes, n, k, rest=rest)
    return by_rows(sizes, k, n, rest=rest, kind=kind, bias=draw.choice([None, None, (n,), (len(sizes), n)]))


def gated(z, activation="silu", interleaved=False, alpha=1, limit=None, up_offset=0):
    if callable(activation):
        return activation(z)
    gate, up = (z[:, ::2], z[:, 1::2]) if interleaved else z.tensor_split(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](alpha * gate) / alpha * (up + up_offset)


def moe_reference(x, w_gate_up, w_down, ids, weights, *, b_gate_up=None, b_down=None, **gate):
    shape, k = x.shape[:-1], ids.shape[-1]
    x, ids = x.reshape(shape.numel(), x.shape[-1]), ids.reshape(shape.numel(), k)
    rows = None
    for expert in range(len(w_down)):
        token, slot = torch.where(ids == expert)
        z = linear(x[token], w_gate_up[expert], None if b_gate_up is None else b_gate_up[expert])
        y = linear(gated(z, **gate), w_down[expert], None if b_down is None else b_down[expert])
        rows = (y.new_zeros(len(x), k, y.shape[1]) if rows is None else rows).index_put((token, slot), y)
    return (rows * weights.reshape(len(x), k, 1)).sum(1).to(rows.dtype).view(*shape, rows.shape[2])


def experts(tokens, width, hidden, count, k, *, kind=Random, biased=False, ids=None, wide=False, out=None, **gate):
    tokens, out = tokens if isinstance(tokens, tuple) else (tokens,), width if out is None else out
    biases = {"b_gate_up": Random(count, 2 * hidden), "b_down": Random(count, out)} if biased else {}
    return Sample(
        Random(*tokens, width),
        kind(count, 2 * hidden, width, scale=max(width, 1) ** -0.5),
        kind(count, out, hidden, scale=max(hidden, 1) ** -0.5),
        Indices(*tokens, k, **{"limit": count, **(ids or {})}),
        Random(*tokens, k, wide=wide),
        **biases,
        **gate,
    )


def unusual_gate(z):
    left, right = z.tensor_split(2, -1)
    return left.tanh() * right.roll(1, -1)


def draw_moe(draw):
    rows, width, hidden = draw.product_sizes(most=500)
    count, k = draw.size(1, 6), draw.randint(1, 3)
    gate = {"activation": draw.choice(activations_for(rows * hidden))} | draw.some(interleaved=True, up_offset=1.0)
    return experts(
        draw.split(max(rows // k, 1)),
        width,
        hidden,
        count,
        k,
        kind=draw.choice([Random, Transposed]),
        ids={"dtype": draw.choice(INDEX_DTYPES), **draw.some(ignored=count)},
        **draw.some(biased=True, wide=True),
        **({"activation": unusual_gate} if draw.chance(0.2) else gate | draw.some(alpha=1.702)),
    )


def malformed(**changes):
    tensors = {"x": Random(5, 8), "w_gate_up": Random(3, 12, 8), "w_down": Random(3, 8, 6)}
    return Sample(**tensors | {"expert_ids": Indices(5, 2, limit=3), "expert_weights": Random(5, 2)} | changes)


CLAMPED = {"interleaved": True, "alpha": 1.702, "limit": 1.5, "up_offset": 1.0}
THREE = Ends(2, 0, 3)

CASES = [
    Case(
        F.grouped_mm,
        grouped_mm_reference,
        small=by_rows([2, 0, 3], 3, 2, rest=1, bias=(3, 2)),
        samples=[
            by_rows([40, 0, 150, 7], 64, 72),
            by_rows([130, 300, 1, 129], 136, 200, kind=Random, rest=9),
            by_rows([3, 0, 0, 18], 21, 13, bias=(4, 13)),
            by_rows([1] * 37 + [0, 20], 8, 264, kind=Random, bias=(264,)),
            by_depth([70, 0, 1, 128], 136, 200, rest=3),
            by_depth([5, 66], 11, 19, kind=Random),
            by_columns([9, 0, 140], 24, 40, rest=2),
            Sample(Random(3, 20, 16), Random(3, 16, 24)),
        ],
        empty=[
            by_rows([0, 0], 8, 16),
            by_rows([0, 0], 8, 16, rest=3),
            by_rows([2, 1], 0, 8, bias=(2, 8)),
            by_rows([2, 1], 8, 0),
            by_depth([0, 0], 8, 16),
        ],
        bad=[
            (Sample(Random(5), Random(3, 5, 2), offs=THREE), ValueError, r"mat_a is \(5,\)"),
            (Sample(Random(5, 4), Random(3, 6, 2), offs=THREE), ValueError, "an inner size of 4"),
            (Sample(Random(5, 4), Random(3, 4, 2, dtype=torch.float64), offs=THREE), TypeError, "dtype of mat_b"),
            (Sample(Random(5, 4), Random(3, 4, 2)), TypeError, "offs is of type NoneType"),
            (Sample(Random(5, 4), Random(2, 4, 2), offs=THREE), ValueError, "an end for each group"),
            (Sample(Random(5, 4), Random(1, 4, 2), offs=Ends(5, dtype=torch.int64)), TypeError, "expected int32"),
            (Sample(Random(3, 5, 4), Random(3, 4, 2), offs=THREE), ValueError, "offs is a tensor"),
            (Sample(Random(3, 5, 4), Random(2, 4, 2)), ValueError, "3 matrices"),
            (Sample(Random(5, 4), Random(3, 4, 2), offs=THREE, bias=Random(3)), ValueError, r"bias is \(3,\)"),
            (Sample(Random(4, 5), Random(5, 2), offs=THREE, bias=Random(2)), ValueError, "bias is a tensor"),
            (Sample(Random(5, 4), Random(3, 4, 2), offs=THREE, out_dtype=torch.float16), TypeError, "out_dtype"),
        ],
        draw=draw_grouped_mm,
        large=(by_rows([162, 0, 2577, 446, 0, 83] * 2, 520, 776, rest=70), by_depth([9000, 0, 33, 700], 520, 1288)),
        lower_paths=("sm80", "simt"),
    ),
    Case(
        F.moe,
        moe_reference,
        small=experts(3, 3, 2, 2, 2, biased=True, **CLAMPED),
        samples=[
            experts(50, 64, 40, 4, 2),
            experts(40, 24, 16, 4, 2, biased=True, ids={"ignored": 4}, activation=unusual_gate),
            experts((2, 150), 136, 200, 3, 2, biased=True, wide=True, activation="gelu_tanh"),
            experts(90, 72, 104, 5, 3, kind=Transposed, biased=True, ids={"ignored": 5}, **CLAMPED),
            experts(33, 40, 24, 6, 2, kind=Transposed, ids={"limit": 1, "dtype": torch.int32}, activation="relu2"),
            experts(21, 13, 7, 3, 5, biased=True, out=9, activation="gelu", limit=1.0),
            experts(21, 16, 5, 3, 1, interleaved=True),
            experts(300, 8, 8, 270, 2),  # longer runs in the sort
        ],
        empty=[experts(0, 8, 8, 3, 2, biased=True), experts(4, 8, 8, 3, 0), experts(4, 8, 0, 3, 2, biased=True)],
        bad=[
            (malformed(x=Random(5, 7)), ValueError, r"w_gate_up is \(3, 12, 8\)"),
            (malformed(w_gate_up=Random(3, 13, 8)), ValueError, r"2 \* hidden"),
            (malformed(w_down=Random(2, 8, 6)), ValueError, r"\[3, out_features, 6\]"),
            (malformed(w_down=Random(3, 8, 6, dtype=torch.float64)), TypeError, "dtype of w_down"),
            (malformed(expert_ids=Random(5, 2)), TypeError, "int64 or int32"),
            (malformed(expert_ids=Indices(4, 2, limit=3)), ValueError, "k ids for each"),
            (malformed(expert_weights=Random(5, 1)), ValueError, r"expert_weights is \(5, 1\)"),
            (malformed(expert_weights=Random(5, 2, dtype=torch.float64)), TypeError, "dtype of expert_weights"),
            (malformed(b_down=Random(8)), ValueError, r"b_down is \(8,\)"),
            (malformed(activation="swish"), ValueError, "activation is 'swish'"),
            (malformed(alpha=0), ValueError, "a positive number"),
            (malformed(limit=-1), ValueError, "limit is -1"),
            (malformed(activation=unusual_gate, limit=7), ValueError, "activation is a function"),
            (malformed(activation=torch.tanh), ValueError, r"result of activation is \(10, 12\)"),
        ],
        draw=draw_moe,
        large=(
            experts(4000, 520, 200, 24, 4),
            experts(3000, 520, 584, 8, 2, kind=Transposed, biased=True, ids={"ignored": 8}, **CLAMPED),
        ),
        lower_paths=("sm80", "simt"),
    ),
]
