"""A model's own `eager_attention_forward`: whether it is softmax attention, and which options it heeds."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastops.patching.huggingface.internals import EAGER
from fastops.patching.huggingface.reading.probe import ARITHMETIC, MOVES, Trial, require, same
from fastops.patching.huggingface.reading.reader import SIZES
from fastops.patching.huggingface.reading.stand_in import Run, Subject

# The largest score is only ever subtracted from a softmax's input.
_OPERATIONS = MOVES | ARITHMETIC | {"matmul", "softmax", "tanh", "dropout", "max", "logsumexp", "sigmoid"}
_HEAD_SIZE, _SCALE, _CAP, _RATE = 8, 0.3, 1.7, 0.25


class Eager(NamedTuple):
    heeds: frozenset[str]  # among "softcap" and "position_bias", and "scaling" if that may be left out
    has_sinks: bool  # which are the module's own


def eager_function(module: nn.Module) -> Any:
    """That of the file which defines the module, whose class FSDP may have derived from."""
    homes = [sys.modules[cls.__module__] for cls in type(module).__mro__]
    return next(iter([getattr(home, EAGER) for home in homes if hasattr(home, EAGER)]))


def _weights(q: Tensor, k: Tensor, mask: Tensor, sinks: Any, options: dict[str, Any]) -> Tensor:
    scores = q @ k.mT * options.get("scaling", _HEAD_SIZE**-0.5)
    scores = _CAP * torch.tanh(scores / _CAP) if "softcap" in options else scores
    scores = scores + mask + (options["position_bias"].value if "position_bias" in options else 0)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.value.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]


def _agrees(subject: Subject, sinks: Any, size: tuple[int, int], **options: Any) -> bool:
    run, groups = Run(subject, Trial(_OPERATIONS)), subject.setting("num_key_value_groups") or 1
    (batch, queries), heads, trial = size, 2 * groups if sinks is None else len(sinks.value), run.trial
    q, mask = trial.probe(batch, heads, queries, _HEAD_SIZE), trial.probe(batch, 1, queries, queries + 1)
    k, v = [trial.probe(batch, heads // groups, queries + 1, _HEAD_SIZE) for _ in range(2)]
    if "position_bias" in options:
        options["position_bias"] = trial.probe(1, heads, queries, queries + 1)
    mixed, _ = eager_function(subject.module)(run.stand_in, q, k, v, mask, **options)

    keys, values = [x.value.repeat_interleave(groups, 1) for x in (k, v)]
    weights = _weights(q.value, keys, mask.value, run.tensors.get("sinks"), options)
    if options["dropout"] and subject.training:
        # Dropout scales each weight, so a factor may come before it or after.
        (call,) = trial.calls
        weights = weights / call.input.value * call.output.value if call.callee == _RATE else weights
    return same(mixed, (weights @ values).transpose(1, 2))


def read_eager(subject: Subject) -> Eager:
    sinks = subject.setting("sinks")
    usual = all(
        _agrees(subject, sinks, size, scaling=_SCALE, dropout=rate)
        for size, rate in zip(SIZES, (0.0, _RATE), strict=True)
    )
    require(usual, "it computes something else")
    heeds = set()
    given: dict[str, Any] = {"softcap": _CAP, "position_bias": True}
    for name, options in {"scaling": {}, **{key: {"scaling": _SCALE, key: given[key]} for key in given}}.items():
        try:
            heeds |= {name} if _agrees(subject, sinks, SIZES[0], dropout=0.0, **options) else set()
        except TypeError:  # It has no default for the scale.
            continue
    return Eager(frozenset(heeds), sinks is not None)
