import math
from itertools import pairwise

import torch

from fastops import functional as F
from tests.cases.spec import Case, Indices, Random, Sample


class Given(Indices):
    """These very integers or booleans."""

    def __init__(self, values, dtype=None):
        self.values = torch.as_tensor(values, dtype=dtype)

    def make(self, dtype, device):
        return self.values.to(device, copy=True)


def coin_flips(*shape):
    return Given(torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.7)


def visible(queries, keys, causal, window, device):
    """For one sequence."""
    before, after = (window - 1,) * 2 if isinstance(window, int) else window or (None, None)
    seen, diagonal = torch.ones(queries, keys, dtype=torch.bool, device=device), keys - queries
    if causal or after is not None:
        seen = seen.tril(diagonal + (0 if causal else after))
    return seen if before is None else seen.triu(diagonal - before)


def attention_reference(
    q, k, v, *, causal=False, scale=None, window=None, softcap=None, attn_mask=None, key_mask=None, key_lengths=None,
    cu_seqlens=None, cu_seqlens_k=None, deterministic=False, return_lse=False, sinks=None, survival=None,
):  # fmt: skip
    """The textbook form, with every intermediate in the inputs' dtype. Dropout multiplies by `survival`."""
    shape = q.shape
    if cu_seqlens is not None:
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)

    batch, _, queries, keys = scores.shape
    seen = torch.zeros(batch, 1, queries, keys, dtype=torch.bool, device=q.device)
    if cu_seqlens is not None:
        starts = cu_seqlens.tolist(), (cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).tolist()
        for (q0, q1), (k0, k1) in zip(*map(pairwise, starts), strict=True):
            seen[..., q0:q1, k0:k1] = visible(q1 - q0, k1 - k0, causal, window, q.device)
    elif key_lengths is not None:
        for row, length in enumerate(key_lengths.tolist()):
            seen[row, ..., :length] = visible(queries, length, causal, window, q.device)
    else:
        seen[:] = visible(queries, keys, causal, window, q.device)
    if key_mask is not None:
        seen = seen & key_mask.reshape(batch, 1, 1, keys)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask.to(scores.dtype)

    sees_any = seen.any(-1, keepdim=True)
    if sinks is not None:
        sees_any = sees_any | (sinks > -torch.inf)[:, None, None]
    scores = scores.masked_fill(~seen & sees_any, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(batch, -1, queries, 1)], -1)
    weights = scores.softmax(-1)[..., :keys] * sees_any
    if survival is not None:
        weights = weights * survival.to(weights.dtype)
    out = torch.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*shape[:3], v.shape[3])
    if not return_lse:
        return out
    lse = (
        scores.to(torch.promote_types(scores.dtype, torch.float32))
        .logsumexp(-1, keepdim=True)
        .masked_fill(~sees_any, -torch.inf)
    )
    return out, lse.transpose(1, 2).reshape(shape[:3]).transpose(1, 2)


def packed_reference(qkv, kv_heads=None, **options):
    kv_heads = kv_heads or qkv.shape[2] // 3
    return attention_reference(*qkv.tensor_split([-2 * kv_heads, -kv_heads], 2), **options)


def sdpa_reference(*args, **kwargs):
    """torch's own mathematics, with intermediates in the inputs' dtype, as its fused kernels round theirs."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


def heads(batch, queries, keys, query_heads, kv_heads, size, value_size=None, **options):
    k, v = (Random(batch, keys, kv_heads, columns) for columns in (size, value_size or size))
    return Sample(Random(batch, queries, query_heads, size), k, v, **options)


def by_head(of_query, of_keys, **options):
    return Sample(Random(*of_query), Random(*of_keys), Random(*of_keys), **options)


def refused(error, message, **options):
    return heads(2, 4, 4, 1, 1, 8, **options), error, message


def draw_sizes(draw):
    """With one key, or a mask that leaves one, the scores get no gradient but rounding noise."""
    longest = math.isqrt(2 * draw.elements)
    kv_heads, size = draw.randint(1, 2), draw.choice([draw.size(1, 512), 32, 64, 128])
    return (
        draw.randint(1, 2),
        draw.size(1, longest),
        draw.size(8, longest),
        kv_heads * draw.randint(1, 3),
        kv_heads,
        size,
    )


def draw_mask(draw, *shape):
    return draw.choice([Random, coin_flips])(*draw.broadcastable(shape[:-1]), shape[-1])


def draw_options(draw, batch, queries, keys, query_heads):
    options = draw.some(causal=True, scale=0.2, deterministic=True, return_lse=True)
    rare = {
        "window": draw.randint(4, keys),
        "softcap": 5.0,
        "sinks": Random(query_heads),
        "key_mask": coin_flips(batch, keys),
        "key_lengths": Given([draw.randint(4, keys) for _ in range(batch)]),
        "attn_mask": draw_mask(draw, batch, query_heads, queries, keys),
    }
    return options | dict(draw.sample(list(rare.items()), draw.randint(0, 2)))


def draw_flash(draw):
    sizes = draw_sizes(draw)
    return heads(*sizes, draw.choice([None, None, draw.size(1, 512)]), **draw_options(draw, *sizes[:4]))


def draw_packed(draw):
    batch, _, length, query_heads, kv_heads, size = draw_sizes(draw)
    options = draw_options(draw, batch, length, length, query_heads)
    return Sample(Random(batch, length, query_heads + 2 * kv_heads, size), kv_heads=kv_heads, **options)


def draw_sdpa(draw):
    batch, queries, keys, query_heads, kv_heads, size = draw_sizes(draw)
    leading = draw.choice([(), (batch,), (batch,), (1, batch)])
    masks = [{}, {"is_causal": queries > 1}, {"attn_mask": draw_mask(draw, *leading, query_heads, queries, keys)}]
    options = {"enable_gqa": True, **draw.choice(masks), **draw.some(scale=0.2)}
    return by_head((*leading, query_heads, queries, size), (*leading, kv_heads, keys, size), **options)


CASES = [
    Case(
        F.flash_attention,
        attention_reference,
        small=heads(1, 3, 4, 2, 1, 3, 2, causal=True, scale=0.7, window=3, softcap=2.0, return_lse=True,
                    sinks=Random(2), attn_mask=Random(2, 3, 4), key_mask=Given([[True, True, False, True]])),
        samples=[
            heads(2, 33, 33, 4, 2, 64, causal=True),
            heads(1, 200, 200, 1, 1, 32, causal=True),
            heads(1, 113, 203, 1, 1, 64),
            heads(1, 70, 140, 2, 1, 128, causal=True),
            heads(1, 170, 20, 1, 1, 40, causal=True),
            heads(16, 1, 65, 2, 2, 16, scale=0.5),  # With few queries, the size of PyTorch's error is luck.
            heads(1, 9, 9, 1, 1, 16, scale=-0.3),
            heads(1, 10, 35, 2, 1, 21),
            heads(1, 70, 90, 1, 1, 256, causal=True),
            heads(1, 20, 30, 1, 1, 192, 128, softcap=3.0, return_lse=True),
            heads(2, 30, 30, 1, 1, 16, causal=True, window=9, cu_seqlens=Given([0, 7, 7, 41, 58], torch.int32)),
            heads(2, 2, 300, 4, 1, 64, causal=True, key_lengths=Given([290, 3])),
            heads(2, 20, 40, 2, 1, 32, attn_mask=Random(2, 20, 40), key_mask=coin_flips(2, 40)),
            heads(2, 50, 35, 4, 2, 64, causal=True, window=12, sinks=Random(4), return_lse=True),
            heads(1, 150, 140, 2, 1, 192, 128, causal=True),
            heads(1, 70, 90, 2, 1, 512, causal=True),
            heads(1, 20, 35, 1, 1, 24, 328, attn_mask=Random(20, 35)),
            heads(2, 100, 110, 4, 1, 16, attn_mask=Random(100, 110)),
            heads(2, 5, 7, 128, 32, 8, causal=True),
            heads(1, 2, 600, 48, 16, 24, sinks=Random(48, scale=0.3, shift=5)),
        ],
        empty=[heads(0, 4, 4, 2, 2, 32), heads(1, 0, 4, 2, 2, 32), heads(1, 4, 0, 2, 2, 32),
               heads(1, 0, 4, 1, 1, 8, attn_mask=Random(4)), heads(1, 0, 4, 2, 1, 8, sinks=Random(2)),
               heads(1, 4, 0, 2, 1, 8, sinks=Random(2))],
        bad=[
            (heads(1, 4, 4, 3, 2, 8), ValueError, r"k is \(1, 4, 2, 8\); expected \[1, length, a divisor of 3, 8\]"),
            (heads(1, 4, 4, 1, 1, 520), ValueError, "head size of 1 to 512"),
            (Sample(Random(1, 4, 1, 8), Random(1, 4, 1, 8), Random(1, 5, 1, 8)), ValueError, "shape of v"),
            refused(ValueError, "window is 0", window=0),
            refused(ValueError, r"window is \(-1, 0\)", window=(-1, 0)),
            refused(ValueError, "softcap is 0", softcap=0),
            refused(ValueError, "shape of sinks", sinks=Random(2)),
            refused(TypeError, "dtype of sinks", sinks=Indices(1, limit=2)),
            refused(TypeError, "sinks is of type float", sinks=1.0),
            refused(ValueError, "dropout_p is 1.5", dropout_p=1.5),
            refused(TypeError, "key_mask is of type torch.int64", key_mask=Indices(2, 4, limit=2)),
            refused(ValueError, "shape of key_mask", key_mask=coin_flips(4)),
            refused(ValueError, "shape of key_lengths", key_lengths=Given([1])),
            refused(ValueError, r"broadcasts to \(2, 1, 4, 4\)", attn_mask=Random(2, 4, 4)),
            refused(TypeError, "dtype of attn_mask", attn_mask=Indices(4, 4, limit=2)),
            refused(TypeError, "dtype of cu_seqlens", cu_seqlens=Random(3)),
            refused(ValueError, "None beside attn_mask", cu_seqlens=Given([0, 8]), attn_mask=Random(4)),
            refused(ValueError, "since cu_seqlens_k is given", cu_seqlens_k=Given([0, 8])),
            (heads(1, 4, 5, 1, 1, 8, cu_seqlens=Given([0, 4])), ValueError, "q and k differ in length"),
        ],
        draw=draw_flash,
        large=(
            heads(3, 1023, 1024, 12, 12, 64, causal=True, deterministic=True),
            heads(1, 1500, 1500, 8, 2, 128, causal=True),
            heads(1, 2300, 2300, 4, 4, 64, causal=True),
            heads(2, 777, 900, 4, 1, 96),
            heads(2, 1100, 1100, 8, 4, 256, causal=True),
            heads(2, 1100, 1300, 4, 4, 192, 128, causal=True),
            heads(2, 1100, 1300, 2, 1, 512),
            heads(32, 512, 512, 8, 8, 64, attn_mask=Random(8, 512, 512)),
            heads(8, 500, 700, 12, 4, 128, attn_mask=coin_flips(8, 1, 500, 700)),
            heads(1024, 49, 49, 3, 3, 32, attn_mask=Random(3, 49, 49)),
            heads(65536, 2, 2, 1, 1, 32),
            heads(1, 2, 2, 65536, 65536, 32),
        ),
        lower_paths=("sm80", "simt"),
    ),
    Case(
        F.packed_flash_attention,
        packed_reference,
        small=Sample(Random(1, 4, 4, 3), kv_heads=1, causal=True, attn_mask=Random(2, 4, 4), return_lse=True),
        samples=[
            Sample(Random(2, 40, 6, 32), causal=True),
            Sample(Random(1, 17, 8, 24), kv_heads=2, scale=0.1),
            Sample(Random(2, 17, 5, 16), kv_heads=1, cu_seqlens=Given([0, 5, 30]), sinks=Random(3), return_lse=True),
            Sample(Random(2, 17, 3, 16), cu_seqlens=Given([0, 5, 17, 34]), return_lse=True),
        ],
        empty=[Sample(Random(2, 0, 3, 32))],
        bad=[
            (Sample(Random(1, 4, 4, 8)), ValueError, "a multiple of 3 heads"),
            (Sample(Random(1, 4, 7, 8), kv_heads=2), ValueError, "kv_heads is 2; expected a divisor of 7"),
        ],
        draw=draw_packed,
        lower_paths=("sm80", "simt"),
    ),
    Case(
        F.scaled_dot_product_attention,
        sdpa_reference,
        small=by_head((1, 2, 3, 4), (1, 1, 4, 4), attn_mask=Random(2, 3, 4), scale=0.7, enable_gqa=True),
        samples=[
            by_head((2, 4, 18, 32), (2, 2, 25, 32), is_causal=True, enable_gqa=True),
            by_head((2, 2, 25, 16), (2, 2, 18, 16), is_causal=True),
            by_head((2, 2, 9, 16), (2, 2, 20, 16), attn_mask=coin_flips(2, 1, 9, 20)),
            by_head((2, 2, 9, 16), (2, 2, 20, 16), attn_mask=coin_flips(2, 1, 1, 20)),
            by_head((2, 2, 9, 16), (1, 1, 20, 16), attn_mask=Random(9, 20)),
            by_head((9, 16), (20, 16), attn_mask=coin_flips(9, 20)),
            by_head((3, 9, 16), (3, 20, 16), attn_mask=Random(3, 1, 20)),
            by_head((2, 2, 1, 5, 8), (2, 3, 7, 8), attn_mask=coin_flips(2, 1, 1, 5, 7)),
            Sample(Random(1, 2, 5, 24), Random(1, 2, 7, 24), Random(1, 2, 7, 72)),
        ],
        empty=[by_head((0, 2, 4, 8), (0, 2, 4, 8)), by_head((1, 2, 0, 8), (1, 2, 4, 8))],
        bad=[
            (by_head((1, 4, 3, 8), (1, 2, 3, 8)), ValueError, "4 heads, or with enable_gqa"),
            (by_head((2, 1, 3, 8), (3, 1, 3, 8)), ValueError, "batch of key and value"),
            (by_head((3, 8), (3, 16)), ValueError, "a head size of 8"),
        ],
        draw=draw_sdpa,
        lower_paths=("sm80", "simt"),
    ),
]  # fmt: skip
