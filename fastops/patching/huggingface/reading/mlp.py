"""MLPs: `down(activation(up(x)))`, or with a gate, which may share its weight with `up`. BERT's has no `down`."""

from typing import NamedTuple

from fastops.patching.huggingface.reading.probe import ACTIVATIONS, MOVES, Call, Trial, Unreadable, require, same
from fastops.patching.huggingface.reading.reader import SIZES, Reader, agreed
from fastops.patching.huggingface.reading.stand_in import Run, Subject, attribute, width_of

_OPERATIONS = MOVES | {"mul", "dropout", *ACTIVATIONS}


class Mlp(NamedTuple):
    """Layers by their names. A callee is as in `probe.Call`."""

    gate: str | None  # If it is `up` too, each is a half.
    up: str
    is_gate_first: bool
    activation: str
    down: str | None
    after: tuple[str | float, ...]  # what is then called in turn
    idle: tuple[str, ...]


def is_linear(subject: Subject, call: Call) -> bool:
    is_layer = isinstance(call.callee, str) and not call.callee.startswith("F.")
    return is_layer and width_of(attribute(subject.module, str(call.callee))) is not None


def _try(subject: Subject, size: tuple[int, int]) -> Mlp:
    layers = [layer for layer in subject.module.children() if width_of(layer)]
    require(layers, "it has no linear layer")
    run = Run(subject, Trial(_OPERATIONS))
    x = run.trial.probe(*size, 8)
    y, calls = run(x), run.trial.calls
    first = [call for call in calls if call.input is x and is_linear(subject, call)]
    inner = [call for call in calls if call not in first][:1] if first else []
    require(inner and isinstance(inner[0].callee, str) and not is_linear(subject, inner[0]), "it has no activation")
    activation = inner[0]
    tail = [] if y is activation.output else run.trial.tail(y, lambda call: is_linear(subject, call))
    require(len(calls) == len(first) + 1 + len(tail) and not run.tensors, "it has further layers")
    names = [str(call.callee) for call in (activation, *tail[:1])]
    rest = (names[0], names[1] if tail else None, tuple(call.callee for call in tail[1:]), tuple(run.idle))
    hidden, results = tail[0].input if tail else y, [(str(call.callee), call.output.value) for call in first]

    if len(first) == 1 and same(activation.input, results[0][1]) and same(hidden, activation.output.value):
        return Mlp(None, results[0][0], True, *rest)
    if len(first) == 1:
        results = [(results[0][0], half) for half in results[0][1].chunk(2, -1)]
    for order in (1, -1) if len(results) == 2 and tail else ():
        (gate, of_gate), (up, of_up) = results[::order]
        if same(activation.input, of_gate) and same(hidden, activation.output.value * of_up):
            return Mlp(gate, up, order == 1, *rest)
    raise Unreadable("it computes something else")


mlp_form = Reader("MLP", lambda subject: agreed([_try(subject, size) for size in SIZES]))
