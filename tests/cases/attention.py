import torch

from fastops import functional as F
from tests.cases.spec import Case, Random, Sample


def attention_reference(q, k, v, causal=False, scale=None):
    """The textbook form, with every intermediate in the inputs' dtype."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    queries, keys = scores.shape[2:]
    seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries if causal else keys)
    weights = scores.masked_fill(~seen & seen.any(1, keepdim=True), -torch.inf).softmax(-1) * seen
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def packed_reference(qkv, kv_heads=None, **options):
    kv_heads = kv_heads or qkv.shape[2] // 3
    return attention_reference(*qkv.tensor_split([-2 * kv_heads, -kv_heads], 2), **options)


def heads(batch, queries, keys, query_heads, kv_heads, size, **options):
    key = Random(batch, keys, kv_heads, size)
    return Sample(Random(batch, queries, query_heads, size), key, key, **options)


CASES = [
    Case(
        F.flash_attention,
        attention_reference,
        small=heads(1, 3, 4, 2, 1, 3, causal=True, scale=0.7),
        samples=[
            heads(2, 33, 33, 4, 2, 64, causal=True),
            heads(1, 200, 200, 1, 1, 32, causal=True),
            heads(1, 113, 203, 1, 1, 64),
            heads(1, 70, 140, 2, 1, 128, causal=True),
            heads(1, 170, 20, 1, 1, 40, causal=True),
            heads(2, 1, 65, 2, 2, 16, scale=0.5),
            heads(1, 9, 9, 1, 1, 16, scale=-0.3),
            heads(1, 10, 35, 2, 1, 21),
            heads(1, 6, 7, 1, 1, 256, causal=True),
        ],
        empty=[heads(0, 4, 4, 2, 2, 32), heads(1, 0, 4, 2, 2, 32), heads(1, 4, 0, 2, 2, 32)],
        bad=[
            (
                heads(1, 4, 4, 3, 2, 8),
                ValueError,
                r"shape of k is \(1, 4, 2, 8\); expected \[1, length, a divisor of 3, 8\]",
            ),
            (heads(1, 4, 4, 1, 1, 264), ValueError, "head size of 1 to 256"),
            (Sample(Random(1, 4, 1, 8), Random(1, 4, 1, 8), Random(1, 5, 1, 8)), ValueError, "shape of v"),
        ],
        large=(
            heads(3, 1023, 1024, 12, 12, 64, causal=True),
            heads(1, 1500, 1500, 8, 2, 128, causal=True),
            heads(2, 777, 900, 4, 1, 96),
            heads(65536, 2, 2, 1, 1, 32),
            heads(1, 2, 2, 65536, 65536, 32),
        ),
        lower_paths=("simt",),
    ),
    Case(
        F.packed_flash_attention,
        packed_reference,
        small=Sample(Random(1, 4, 4, 3), kv_heads=1, causal=True),
        samples=[Sample(Random(2, 40, 6, 32), causal=True), Sample(Random(1, 17, 8, 24), kv_heads=2, scale=0.1)],
        empty=[Sample(Random(2, 0, 3, 32))],
        bad=[
            (Sample(Random(1, 4, 4, 8)), ValueError, "a multiple of 3 heads"),
            (Sample(Random(1, 4, 7, 8), kv_heads=2), ValueError, "kv_heads is 2; expected a divisor of 7"),
        ],
        lower_paths=("simt",),
    ),
]
