"""An embedding whose table is also the output layer's weight, in a model that calls the two apart."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor

from fastops.nn.fusable import is_plain
from fastops.ops.core.gradients import adds_own_gradients
from fastops.ops.rows.embedding import tied_embedding

_current: ContextVar["Tie | None"] = ContextVar("fastops.tie", default=None)


class Tie:
    """Within it, the first embedding from `table` leaves an alias of that in `weight`, for the output layer to use."""

    def __init__(self, table: Tensor) -> None:
        self.table = self.weight = table

    def __enter__(self) -> "Tie":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def tied_weight(weight: Any) -> Any:
    """What the output layer is to use for its weight."""
    tie = _current.get() if adds_own_gradients() else None
    return tie.weight if tie is not None and tie.table is weight else weight


def tied_rows(embedding: Any, ids: Tensor) -> Tensor | None:
    """By `tied_embedding`; or None, unless a `Tie` waits for this embedding."""
    tie = _current.get() if adds_own_gradients() else None
    if tie is None or tie.weight is not embedding.weight or not (is_plain(tie.table) and tie.table.requires_grad):
        return None
    if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
        return None
    rows, tie.weight = tied_embedding(ids, tie.table, embedding.padding_idx)
    return rows
