"""The gate of a mixture's experts. Its clamps are not smooth, so it is traced into a graph rather than probed."""

from typing import Any, NamedTuple

from torch import fx

from fastops.nn.gate_form import LAYER, read_gate
from fastops.ops.experts.gate import Gate
from fastops.patching.huggingface.internals import APPLY_GATE
from fastops.patching.huggingface.reading.probe import Trial, require
from fastops.patching.huggingface.reading.reader import Reader
from fastops.patching.huggingface.reading.stand_in import Run, Subject
from fastops.patching.proof import Proof


class GateForm(NamedTuple):
    gate: Gate
    layer: str | None  # that it calls for its activation
    function: Any
    proof: Proof


def _read(subject: Subject) -> GateForm:
    graph, layers = fx.Graph(), []
    tracer, run = fx.proxy.GraphAppendingTracer(graph), Run(subject, Trial(frozenset()))

    def on_call(name: str, x: fx.Proxy) -> fx.Proxy:
        layers.append(name)
        return tracer.create_proxy("call_module", LAYER, (x,), {})

    run.on_call, row = on_call, graph.placeholder("row")
    hidden = getattr(run.stand_in, APPLY_GATE)(fx.Proxy(row, tracer)).node
    # A call whose result is unused may have written to one that is.
    unused = [node for node in graph.nodes if not node.users and node is not hidden]
    gate = None if unused else read_gate(row, hidden)
    require(gate, "it computes something else")
    assert gate
    cls = type(subject.module)
    function = getattr(cls, APPLY_GATE)
    return GateForm(gate, layers[0] if layers else None, function, Proof(function, cls))


gate_form = Reader("gate", _read)
