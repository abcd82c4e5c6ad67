"""Self-attention modules: projections, perhaps norms and RoPE, the cache, transformers' interface, and what follows."""

import itertools
from typing import Any, NamedTuple

from torch import Tensor

from fastops.ops.rows.rope import rope_op
from fastops.patching.huggingface.internals import CACHES, MASK, TABLES
from fastops.patching.huggingface.reading.arguments import forwarded, keywords_for
from fastops.patching.huggingface.reading.mlp import is_linear
from fastops.patching.huggingface.reading.probe import (
    ARITHMETIC,
    MOVES,
    Opaque,
    Probe,
    Trial,
    Unreadable,
    require,
    same,
)
from fastops.patching.huggingface.reading.reader import SIZES, Reader, agreed
from fastops.patching.huggingface.reading.rotary import Halves, Neighbours, each_angle_twice
from fastops.patching.huggingface.reading.stand_in import Run, Subject

_OPERATIONS = MOVES | ARITHMETIC | {"dropout"}
# How a norm is given the heads: as [batch, length, heads * size], [batch, length, heads, size], or heads first.
JOINED, SPLIT, TRANSPOSED = "joined", "split", "transposed"


class Rotation(NamedTuple):
    tables: type  # as the rotary embedding gives them
    width: int
    interleaved: bool


class Attention(NamedTuple):
    projections: tuple[str, ...]  # of queries, keys and values, or one for all
    is_by_head: bool  # That one gives a head's query, key and value side by side.
    heads: int
    kv_heads: int
    head_size: int
    norms: tuple[tuple[str, str], ...]  # none, or the names and layouts for queries and keys
    rotation: Rotation | None
    options: dict[str, Any]  # constants for the attention function
    parameters: dict[str, str]  # the options that are parameters of the module, such as sinks
    out: str | None
    after: tuple[str | float, ...]
    idle: tuple[str, ...]
    forwarded: frozenset[str] = frozenset()  # its arguments that the attention function gets
    cache: str | None = None  # the argument's name
    cache_gets: frozenset[str] | None = None  # the arguments that the cache gets as `kwargs`


def in_layout(heads: Tensor, layout: str) -> Tensor:
    return heads.flatten(2) if layout == JOINED else heads.transpose(1, 2) if layout == TRANSPOSED else heads


def from_layout(x: Tensor, layout: str, head_size: int) -> Tensor:
    return x.unflatten(2, (-1, head_size)) if layout == JOINED else in_layout(x, layout)


def split_heads(projected: Any, form: Attention) -> Any:
    """From the projections' results to queries, keys and values of [batch, length, heads, size]."""
    if len(projected) == 3:
        return [x.unflatten(2, (-1, form.head_size)) for x in projected]
    if form.is_by_head:
        return projected[0].unflatten(2, (-1, 3, form.head_size)).unbind(3)
    return projected[0].unflatten(2, (-1, form.head_size)).split_with_sizes([form.heads, *[form.kv_heads] * 2], 2)


class _Witness:
    """Stands in for the cache and for the attention function."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self.stored: Any = None
        self.attended: Any = None

    def update(self, key: Probe, value: Probe, index: Any, **options: Any) -> tuple[Probe, Probe]:
        require(self.stored is None and options.keys() <= {"kwargs"}, "it gives its cache more than keys and values")
        fetched = self._trial.probe(*key.value.shape), self._trial.probe(*value.value.shape)
        self.stored = (key, value), fetched, index, forwarded(options["kwargs"]) if options else None
        return fetched

    def attend(self, q: Probe, k: Probe, v: Probe, mask: Any, options: dict[str, Any]) -> tuple[Probe, Opaque]:
        require(self.attended is None and type(mask) is Opaque and mask.name == MASK, "it attends by another mask")
        mixed = self._trial.probe(*q.value.transpose(1, 2).shape)
        self.attended = (q, k, v), options, mixed
        return mixed, Opaque("weights")


def _try(subject: Subject, size: tuple[int, int], is_full: bool, tables: tuple[type, int]) -> Attention:
    run, keywords = Run(subject, Trial(_OPERATIONS)), keywords_for(subject, is_full)
    trial, witness = run.trial, _Witness(run.trial)
    x, angles, run.attend = trial.probe(*size, 8), None, witness.attend
    if TABLES in keywords:
        angles = [trial.probe(*size, tables[1] // 2).value for _ in range(2)]
        keywords[TABLES] = tuple(trial.wrap(each_angle_twice(tables[0], table)) for table in angles)
    cache = next((name for name in CACHES if type(keywords.get(name)) is Opaque), None)
    y, weights = run(x, **{**keywords, **({cache: witness} if cache else {})})
    require(witness.attended and type(weights) is Opaque and weights.name == "weights", "it gives other results")

    (q, *kv), options, mixed = witness.attended
    stored, fetched, index, cache_gets = witness.stored or (kv, kv, None, None)
    require(all(same(given, each.value) for given, each in zip(kv, fetched, strict=True)), "it changes what it cached")
    is_own_index = type(index) is Opaque or not witness.stored or index == subject.setting("layer_idx")
    require(is_own_index, "it uses another layer's cache")
    heads = [each.value.transpose(1, 2) for each in (q, *stored)]
    require(heads[1].shape == heads[2].shape and heads[0].shape[3] == heads[1].shape[3], "its heads differ in size")

    tail = (
        [] if same(y, mixed.value.flatten(2)) else trial.tail(y, lambda call: same(call.input, mixed.value.flatten(2)))
    )
    require(
        is_linear(subject, tail[0]) if tail else y.nominal is mixed.nominal, "it computes on the attention's result"
    )
    names = {id(probe): name for name, probe in run.tensors.items()}
    form = Attention(
        *((), False, heads[0].shape[2], heads[1].shape[2], heads[0].shape[3], (), None),
        {key: value for key, value in options.items() if type(value) in (bool, int, float, str)},
        {key: names[id(value)] for key, value in options.items() if type(value) is Probe},
        str(tail[0].callee) if tail else None,
        tuple(call.callee for call in tail[1:]),
        tuple(run.idle),
        forwarded(options),
        cache if witness.stored else None,
        cache_gets,
    )
    known = {*form.options, *form.parameters, *form.forwarded}
    require(all(value is None or key in known for key, value in options.items()), "it has an unusual option")
    calls = [call for call in trial.calls if not any(call is each for each in tail)]
    first = [call for call in calls if call.input is x and is_linear(subject, call)]
    norms = [call for call in calls if not any(call is each for each in first)]
    require(len(first) in (1, 3) and len(norms) in (0, 2), "it has further layers")
    return _with_sources(form, first, norms, heads, angles, tables)


def _with_sources(
    form: Attention, first: list[Any], norms: list[Any], heads: list[Tensor], angles: Any, tables: tuple[type, int]
) -> Attention:
    """Tries each way from the projections to the heads."""
    rotations = [None, *[Rotation(*tables, interleaved) for interleaved in (False, True) if angles]]
    layouts = (JOINED, SPLIT, TRANSPOSED) if norms else ("",)
    for order, is_by_head, layout in itertools.product(itertools.permutations(first), (False, True), layouts):
        found = form._replace(projections=tuple(call.callee for call in order), is_by_head=is_by_head)
        try:
            q, k, v = split_heads([call.output.value for call in order], found)
        except RuntimeError:
            continue
        if not same(heads[2], v):
            continue
        if norms:
            if not all(same(call.input, in_layout(x, layout)) for call, x in zip(norms, (q, k), strict=True)):
                continue
            q, k = [from_layout(call.output.value, layout, form.head_size) for call in norms]
            found = found._replace(norms=tuple((call.callee, layout) for call in norms))
        for rotation in rotations:
            rotated = [
                rope_op.body(x, *angles, x.shape[2], rotation.interleaved, False) if rotation else x for x in (q, k)
            ]
            if same(heads[0], rotated[0]) and same(heads[1], rotated[1]):
                return found._replace(rotation=rotation)
    raise Unreadable("it computes its queries, keys or values otherwise")


def _rotated_shares(settings: Any) -> list[float]:
    if not isinstance(settings, dict):
        return []
    nested = [share for each in settings.values() for share in _rotated_shares(each)]
    return [settings.get("partial_rotary_factor") or 1.0, *nested]


def _read(subject: Subject) -> Attention:
    """The width of its tables is a guess from its settings, which each call checks."""
    size = subject.setting("head_dim") or subject.setting("head_size") or 2
    shares = dict.fromkeys([*_rotated_shares(subject.setting("config", "rope_parameters")), 1.0])
    failure = Unreadable()
    for tables in [(kind, int(size * share) // 2 * 2) for share in shares for kind in (Halves, Neighbours)]:
        try:
            bare, full = [_try(subject, sizes, sizes is SIZES[1], tables) for sizes in SIZES]
        except (Unreadable, RuntimeError) as error:
            failure = error if isinstance(error, Unreadable) else Unreadable("its tables have another width")
            continue
        agreed([bare[:-3], full[:-3]])
        return full
    raise failure


attention_form = Reader("self-attention", _read)
