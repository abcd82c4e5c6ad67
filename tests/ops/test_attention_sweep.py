"""Seeded combinations of lengths, head sizes and features, on every path."""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch

from fastops import functional as F
from tests.cases.attention import attention_reference
from tests.ops.comparison import HALF_DTYPES, assert_matches_reference

pytestmark = pytest.mark.slow

SHORT = [(1, 1), (1, 150), (3, 530), (2, 5), (40, 1), (17, 129), (113, 203), (203, 113), (128, 128), (130, 270)]
LONG = [(1, 1024), (5, 3000), (16, 515), (256, 256), (384, 1000), (1023, 1024), (1024, 1023), (2200, 2200)]
SHORT_SEEDS = {"sm90": 60, "sm80": 60, "simt": 16}


def padding(rng, batch, keys):
    mask = torch.ones(batch, keys, dtype=torch.bool)
    for row in mask:
        start, stop = sorted(rng.randint(0, keys) for _ in range(2))
        row[rng.choice([slice(stop), slice(start, None), slice(start, stop), slice(start, None, 3)])] = False
    return mask


def boundaries(rng, count, rows):
    """Some sequences are empty, and rows may be left over."""
    cuts = sorted(rng.randint(0, rows) for _ in range(count))
    return torch.tensor([0, *cuts[:-1], rng.choice([cuts[-1], rows, rows])], dtype=torch.int32)


def draw_problem(rng, lengths, most_heads, dtype):
    queries, keys = rng.choice(lengths)
    batch, kv_heads, group = rng.randint(1, 2), rng.randint(1, most_heads), rng.randint(1, most_heads + 1)
    size = rng.choice([8, 32, 40, 64, 64, 96, 128, 128, 160, 192, 256, 256, 320, 512])
    value_size = rng.choice([size, size, size, 24, 128])
    shapes = [(queries, kv_heads * group, size), (keys, kv_heads, size), (keys, kv_heads, value_size)]
    tensors = [torch.randn(batch, *shape).to(dtype) for shape in shapes]
    options = {"causal": rng.random() < 0.5, "deterministic": rng.random() < 0.4, "return_lse": rng.random() < 0.3}
    if rng.random() < 0.3:
        options["window"] = rng.choice([rng.randint(2, keys + 1), (rng.randint(0, keys), 20), (None, 70)])
    if rng.random() < 0.25:
        options["softcap"] = rng.choice([2.0, 50.0])
    if rng.random() < 0.35:
        options["key_mask"] = padding(rng, batch, keys)
    dense = [rng.choice([1, full, full]) for full in (batch, kv_heads * group, queries)]
    extra = rng.choice(["", "", "", "", "packed", "packed", "lengths", "boolean", "bias"])
    if extra == "packed":
        count = rng.randint(1, 5)
        options["cu_seqlens"] = boundaries(rng, count, batch * queries)
        if queries != keys:
            options["cu_seqlens_k"] = boundaries(rng, count, batch * keys)
    elif extra == "lengths":
        options["key_lengths"] = torch.tensor(
            [rng.choice([keys, rng.randint(0, keys)]) for _ in range(batch)],
            dtype=[torch.int32, torch.int64][batch % 2],
        )
    elif extra == "boolean":
        options["attn_mask"] = (torch.rand(*dense, keys) < 0.8) & padding(rng, 1, keys)
    elif extra == "bias":
        tensors.append(torch.randn(*dense, keys).to(rng.choice([dtype, torch.promote_types(dtype, torch.float32)])))
    dropout_p = rng.choice([0, 0, 0, 0.25])
    if rng.random() < 0.25:
        options["sinks"] = (3 * torch.randn(kv_heads * group)).to(dtype)
    return tensors, options, dropout_p


def seeded(seed, *args, **options):
    torch.manual_seed(seed)
    return F.flash_attention(*args, **options)


def survivors(seed, q, k, dropout_p, options):
    """Reads dropout's mask off the op itself: with equal scores, one-hot values show each key's weight."""
    packing = {name: options[name] for name in ("cu_seqlens", "cu_seqlens_k") if name in options}
    q, k = (torch.zeros_like(x[..., :8]) for x in (q, k))
    if packing:
        q, k = (x.flatten(0, 1)[None] for x in (q, k))
    one_hot = torch.eye(k.shape[1], dtype=k.dtype, device=k.device)[:, None].expand(*k.shape[:3], -1)
    parts = [seeded(seed, q, k, v, dropout_p=dropout_p, **packing) for v in one_hot.split(256, -1)]
    return torch.cat(parts, -1).transpose(1, 2) > 0


def with_joined_gradient(function, shapes):
    def call(joined):
        ends = list(accumulate(shape.numel() for shape in shapes))
        return function(*(part.view(shape) for part, shape in zip(joined.tensor_split(ends[:-1]), shapes, strict=True)))

    return call


def most_keys_seen(q, k, options):
    q, k = (torch.zeros_like(x[..., :1], dtype=torch.float32) for x in (q, k))
    lse = attention_reference(q, k, k, **{**options, "sinks": None, "return_lse": True})[1]
    return round(lse.exp().max().item())


def check_problem(seed, lengths, most_heads, dtypes, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tensors, options, dropout_p = draw_problem(rng, lengths, most_heads, rng.choice(dtypes))
    tensors = [x.to(device).requires_grad_() for x in tensors]
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    print([(tuple(x.shape), x.dtype) for x in tensors], options, dropout_p)
    survival = survivors(seed, *tensors[:2], dropout_p, options).double() / (1 - dropout_p) if dropout_p else None

    def bind(function):
        return lambda q, k, v, *bias: function(q, k, v, **options, **({"attn_mask": bias[0]} if bias else {}))

    ours, reference = (
        bind(partial(seeded, seed, dropout_p=dropout_p)),
        bind(partial(attention_reference, survival=survival)),
    )
    if most_keys_seen(*tensors[:2], options) <= 1:
        # One key makes dS zero by cancellation, so a rounding step of dQ or dK has no size but that of dV.
        ours, reference = (with_joined_gradient(f, [x.shape for x in tensors]) for f in (ours, reference))
        tensors = [torch.cat([x.detach().flatten().to(tensors[0].dtype) for x in tensors]).requires_grad_()]
    assert_matches_reference(ours, reference, tensors)


def dtypes_of(path):
    return HALF_DTYPES + {"sm90": [], "sm80": [torch.float32], "simt": [torch.float32, torch.float64]}[path]


@pytest.mark.parametrize("seed", range(30))
def test_short_with_no_path_forced(device, seed):
    check_problem(1000 + seed, SHORT, 2, dtypes_of("simt"), device)


@pytest.mark.parametrize(
    ("path", "seed"), [(path, seed) for path, count in SHORT_SEEDS.items() for seed in range(count)]
)
def test_short(kernels, monkeypatch, path, seed):
    monkeypatch.setenv("FASTOPS_PATH", path)
    check_problem(seed, SHORT, 1, dtypes_of(path), kernels.device)


@pytest.mark.parametrize("path", SHORT_SEEDS)
@pytest.mark.parametrize("first_seed", range(100, 300, 10))
def test_long(gpu, monkeypatch, path, first_seed):
    monkeypatch.setenv("FASTOPS_PATH", path)
    for seed in range(first_seed, first_seed + (3 if path == "simt" else 10)):
        check_problem(seed, SHORT + 2 * LONG, 3, dtypes_of(path), "cuda")
