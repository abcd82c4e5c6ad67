"""What the attention ops take besides q, k and v."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

MAX_HEAD_SIZE = 512
UNLIMITED = -1

SCHEMA = (
    "Tensor? bias, Tensor? key_mask, Tensor? key_lengths, Tensor? query_starts, Tensor? key_starts, Tensor? seed,"
    " SymInt before, SymInt after, bool from_top, bool heads_first, bool deterministic,"
    " float scale, float softcap, float dropout, bool transposed"
)
TENSOR_COUNT = 6
# These follow SCHEMA in the kernels' schemas. They are no part of Options, which lies in the middle of the layers'
# schemas, where saved programs leave no room.
EXTRAS_SCHEMA = "Tensor? sinks=None, bool allow_tf32=False"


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
    transposed: bool = False  # q, k, v and the results are [batch, heads, length, size], which spares the host views.

    def in_order(self, x: Tensor) -> Tensor:
        """As [batch, length, heads, size], or back again."""
        return x.transpose(1, 2) if self.transposed else x


_OPTION_COUNT = len(Options._fields)


def options_in(arguments: Sequence[Any]) -> Options:
    """From a kernel's arguments after q, k and v."""
    return Options(*arguments[:_OPTION_COUNT])


def sinks_in(arguments: Sequence[Any]) -> Tensor | None:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    return arguments[_OPTION_COUNT] if len(arguments) > _OPTION_COUNT else None
