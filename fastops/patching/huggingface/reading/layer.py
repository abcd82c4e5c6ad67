"""Decoder layers: twice `x + scale * after(branch(before(x)))`, with attention and then an MLP as the branch."""

import itertools
from typing import Any, NamedTuple

from fastops.patching.huggingface.internals import MASK
from fastops.patching.huggingface.reading.arguments import forwarded, keywords_for
from fastops.patching.huggingface.reading.probe import Call, Opaque, Trial, Unreadable, require, same
from fastops.patching.huggingface.reading.reader import SIZES, Reader, agreed
from fastops.patching.huggingface.reading.stand_in import Run, Subject, attribute

_OPERATIONS = frozenset({"add", "radd", "mul", "rmul", "dropout"})


class Residual(NamedTuple):
    """Layers by their names."""

    before: str | None
    branch: str
    after: tuple[str | float, ...]
    scale: float


class Layer(NamedTuple):
    attention: Residual
    mlp: Residual
    idle: tuple[str, ...]
    forwarded: frozenset[str]  # its arguments that the attention gets


def _residual(trial: Trial, calls: list[Call], x: Any, y: Any, branch: int) -> Residual:
    require(same(calls[0].input, x.value) and branch <= 1, "a branch starts elsewhere")
    require(all(call.input is last.output for last, call in itertools.pairwise(calls)), "a branch forks")
    for scale in (1.0, *trial.numbers):
        if same(y, x.value + scale * calls[-1].output.value):
            names = [call.callee for call in calls]
            return Residual(str(names[0]) if branch else None, str(names[branch]), tuple(names[branch + 1 :]), scale)
    raise Unreadable("it adds its branches otherwise")


def _try(subject: Subject, size: tuple[int, int], is_full: bool) -> Layer:
    run, attended = Run(subject, Trial(_OPERATIONS)), []
    call_layer, trial, defaults = run.on_call, run.trial, {each.name: each.default for each in subject.parameters}

    def on_call(name: str, *args: Any, **kwargs: Any) -> Any:
        if MASK not in kwargs:
            return call_layer(name, *args, **kwargs)
        (x,) = args or [kwargs.pop("hidden_states")]
        own = [key for key, value in kwargs.items() if type(value) is not Opaque and value is not defaults.get(key)]
        require(all(kwargs[key] is None for key in own), "it adds an argument")
        attended.append((len(trial.calls), forwarded(kwargs)))
        return trial.call(name, x), Opaque("weights")

    run.on_call, x = on_call, trial.probe(*size, 8)
    y, calls = run(x, **keywords_for(subject, is_full)), trial.calls
    require(len(attended) == 1 and not run.tensors, "it has not one attention")
    place, names = attended[0]
    # The second branch starts where a call first takes something other than the last one's result.
    starts = [i for i in range(place + 1, len(calls)) if calls[i].input is not calls[i - 1].output]
    require(starts, "it has no MLP")
    first, second, middle = calls[: starts[0]], calls[starts[0] :], calls[starts[0]].input
    has_layers = [
        isinstance(call.callee, str) and len(attribute(subject.module, call.callee)._modules) > 0 for call in second
    ]
    require(True in has_layers, "it has no MLP")
    halves = _residual(trial, first, x, middle, place), _residual(trial, second, middle, y, has_layers.index(True))
    return Layer(*halves, tuple(run.idle), names)


def _read(subject: Subject) -> Layer:
    bare, full = [_try(subject, size, size is SIZES[1]) for size in SIZES]
    agreed([bare[:-1], full[:-1]])
    return full


layer_form = Reader("decoder layer", _read)
