"""The FLOPs of attention: those of the query-key pairs that its window lets through."""

from typing import Any

from torch import Tensor

from fastops.ops.attention.options import Options, options_in


def _pairs_up_to(ahead: int, queries: int, keys: int) -> int:
    """How many pairs have a key whose index exceeds their query's by at most `ahead`."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    side = queries + ahead
    return triangle(side) - triangle(side - queries) - triangle(side - keys) + triangle(side - queries - keys)


def _visible_pairs(q: Tensor, k: Tensor, o: Options) -> int:
    (batch, queries, heads, _), keys = o.in_order(q).shape, o.in_order(k).shape[1]
    own_key = 0 if o.from_top else keys - queries
    not_too_late = _pairs_up_to(own_key + o.after, queries, keys) if o.after >= 0 else queries * keys
    too_early = _pairs_up_to(own_key - o.before - 1, queries, keys) if o.before >= 0 else 0
    return batch * heads * (not_too_late - too_early)


def forward_flops(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> int:
    return 2 * _visible_pairs(q, k, options_in(options)) * (q.shape[3] + v.shape[3])


def backward_flops(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> int:
    """Five products: the scores again, and the gradients of the weights, q, k and v."""
    return 2 * _visible_pairs(q, k, options_in(options)) * (3 * q.shape[3] + 2 * v.shape[3])


def skips_keys(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> bool:
    o = options_in(options)
    return any(tensor is not None for tensor in (o.key_mask, o.key_lengths, o.query_starts))
