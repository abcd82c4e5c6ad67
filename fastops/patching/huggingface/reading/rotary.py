"""Rotary embeddings: whether their tables hold each angle twice, so that our kernel may read half."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.patching.huggingface.reading.probe import ARITHMETIC, MOVES, Trial, Unreadable, require, same
from fastops.patching.huggingface.reading.reader import SIZES, Reader, agreed
from fastops.patching.huggingface.reading.stand_in import Run, Subject

_OPERATIONS = MOVES | ARITHMETIC | {"cos", "sin", "matmul", "setitem"}
_AXES = 3  # of a multimodal model's positions: time, height and width


class Halves(NamedTuple):
    """Tables whose second half repeats the first."""

    cos: Tensor
    sin: Tensor


class Neighbours(NamedTuple):
    """Tables whose odd columns repeat the even ones."""

    cos: Tensor
    sin: Tensor


def each_angle_once(kind: type, table: Tensor) -> Tensor:
    return table[..., : table.shape[-1] // 2] if kind is Halves else table[..., ::2]


def each_angle_twice(kind: type, table: Tensor) -> Tensor:
    return torch.cat([table, table], -1) if kind is Halves else table.repeat_interleave(2, -1)


def _try(subject: Subject, positions: tuple[int, ...], *rest: Any) -> type:
    run = Run(subject, Trial(_OPERATIONS, has_gradients=False))
    tables = run(run.trial.probe(*positions[-2:], 8), run.trial.probe(*positions), *rest)
    require(type(tables) is tuple and len(tables) == 2 and not run.trial.calls, "it gives more than two tables")
    for kind in (Halves, Neighbours):
        twice = [each_angle_twice(kind, each_angle_once(kind, table.value)) for table in tables]
        if all(
            table.value.shape[:-1] == positions[-2:] and same(table, t) for table, t in zip(tables, twice, strict=True)
        ):
            return kind
    raise Unreadable("its tables do not hold each angle twice")


def _read(subject: Subject) -> type:
    rest: list[tuple[Any, ...]] = [()]
    if "layer_type" in [parameter.name for parameter in subject.parameters]:
        rest = [(layer_type,) for layer_type in subject.setting("layer_types")]
    axes = (_AXES,) if subject.setting("mrope_section") else ()
    return agreed([_try(subject, (*axes, *size), *each) for size in SIZES for each in rest])


rotary_form = Reader("rotary embedding", _read)
