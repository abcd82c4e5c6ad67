"""What the attention ops take besides q, k and v."""

from typing import NamedTuple

from torch import Tensor

MAX_HEAD_SIZE = 256
UNLIMITED = -1

SCHEMA = (
    "Tensor? bias, Tensor? key_mask, Tensor? key_lengths, Tensor? query_starts, Tensor? key_starts, Tensor? seed,"
    " SymInt before, SymInt after, bool from_top, bool heads_first, bool deterministic,"
    " float scale, float softcap, float dropout"
)
TENSOR_COUNT = 6


class Options(NamedTuple):
    """In the order of SCHEMA."""

    bias: Tensor | None = None  # 4-D, and boolean or additive
    key_mask: Tensor | None = None
    key_lengths: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    seed: Tensor | None = None
    before: int = UNLIMITED  # the window around a query's own key
    after: int = UNLIMITED
    from_top: bool = False  # The first query owns the first key; otherwise the last owns the last.
    heads_first: bool = False  # Results lie in memory as [batch, heads, length, size].
    deterministic: bool = False
    scale: float = 1.0
    softcap: float = 0.0
    dropout: float = 0.0
