"""Takes one graph, and the checkpointed regions in it, from Dynamo's spelling to our layers."""

import re
from collections.abc import Sequence

from torch.fx import Node

from fastops import toolchain
from fastops.backend import boundary
from fastops.backend.catalog import Rewrite
from fastops.backend.graph import Graph
from fastops.backend.outcome import Entry, Report
from fastops.backend.reading import activations
from fastops.backend.reading.calls import read
from fastops.backend.reading.modes import follow_modes
from fastops.backend.reading.simplify import simplify
from fastops.backend.regions import bodies_of, is_checkpoint
from fastops.backend.replacing import attempt
from fastops.backend.values import Fault, Leave, NoGain, is_float, name_of

# Calls that are worth a line in the report if they stay PyTorch's.
_HEAVY = re.compile(r"linear|.*mm|matmul|einsum|sdpa|.*attention.*|conv.*|.*_norm|cross_entropy|nll_loss")


class Passes:
    def __init__(self, rewrites: Sequence[Rewrite], skipped: Sequence[Rewrite] = ()) -> None:
        self.report = Report(graphs=1)
        self.missed: list[Entry] = []  # left for another reason than that PyTorch is as fast
        self._rewrites = rewrites
        self._skipped = {op: rewrite.name for rewrite in skipped for op in rewrite.ops}
        self._refused_by: dict[Node, str] = {}

    def run(self, graph: Graph) -> None:
        for rewrite in self._rewrites:
            if rewrite.is_before_reading:
                self._apply_before_reading(graph, rewrite)
        read(graph)
        marks = boundary.mark(graph)
        simplify(graph, graph.fx.nodes)
        for node in list(graph.fx.nodes):
            if graph.ops.get(node) in activations.ANCHORS:
                simplify(graph, attempt(graph, activations.recognise, node) or ())
        for node in graph.fx.nodes:
            if is_checkpoint(node) and len(node.all_input_nodes[0].users) == 1:
                self.run(_region(graph, node))
        for rewrite in self._rewrites:
            for node in list(graph.fx.nodes):
                if graph.ops.get(node) in rewrite.ops:
                    self._apply(graph, rewrite, node)
        boundary.settle(graph, marks)
        for node in graph.fx.nodes:
            self._record(graph, node)
        graph.fx.lint()
        graph.module.recompile()

    def _apply_before_reading(self, graph: Graph, rewrite: Rewrite) -> None:
        for node in [node for node in graph.fx.nodes if name_of(node)[1] in rewrite.ops]:
            if node not in graph.states:
                follow_modes(graph)
            entry = Entry(rewrite.name, place_of(node))
            try:
                if rewrite.rule(graph, node):
                    self.report.rewritten.append(entry)
                    toolchain.expect("copy", *rewrite.kernels)
            except Leave as reason:
                self._note_left(entry.what, node, reason)

    def _note_left(self, what: str, node: Node, reason: Leave) -> None:
        self.report.left.append(Entry(what, place_of(node), str(reason)))
        if not isinstance(reason, NoGain):
            self.missed.append(self.report.left[-1])

    def _apply(self, graph: Graph, rewrite: Rewrite, node: Node) -> None:
        entry, had_reason = Entry(rewrite.name, place_of(node)), node in graph.why_left
        changed = attempt(graph, rewrite.rule, node, is_reported=True)
        if changed is not None:
            simplify(graph, changed)
            self.report.rewritten.append(entry)
            toolchain.expect("copy", *rewrite.kernels)
        elif node in graph.why_left and not had_reason:
            self._refused_by[node] = rewrite.name

    def _record(self, graph: Graph, node: Node) -> None:
        op, reason = graph.ops.get(node), graph.why_left.get(node)
        if (callable(op) or _is_ours(node) or not node.op.startswith("call")) and not isinstance(reason, Fault):
            return
        name = op if isinstance(op, str) and op not in ("pointwise", "other") else name_of(node)[1]
        name = name or getattr(node.target, "__name__", node.name)
        if not (node in self._refused_by or isinstance(reason, Fault)):
            reason = self._why_heavy_call_is_left(graph, node) if _HEAVY.fullmatch(name) else None
        if reason:
            self._note_left(self._refused_by.get(node, name), node, reason)
        elif (is_float(node) and not graph.is_view(node) and name not in ("item", "getitem")) or (
            bodies_of(graph.module, node) and not is_checkpoint(node)
        ):
            self.report.on_pytorch[name] += 1

    def _why_heavy_call_is_left(self, graph: Graph, node: Node) -> Leave:
        if graph.ops.get(node) in self._skipped:
            return NoGain(f"{self._skipped[graph.ops[node]]} is skipped")
        return graph.why_left.get(node) or NoGain("it is no part of a layer that fastops fuses")


def _is_ours(node: Node) -> bool:
    """An op of a patched model, or a function of the backend's that is more than a spelling."""
    module = getattr(node.target, "__module__", None) or ""
    return "fastops" in module.split(".") and not module.endswith("vocabulary")


def _region(graph: Graph, node: Node) -> Graph:
    (body,) = bodies_of(graph.module, node)
    inner = Graph(body, graph.states[node], graph.inductor, graph)
    pairs = zip(inner.fx.find_nodes(op="placeholder"), node.args[1:], strict=True)
    inner.arguments = {own: boundary.unmarked(given) for own, given in pairs}
    return inner


def place_of(node: Node) -> str:
    """The module's name in the model, or else the line's."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path.startswith("L[")]
    if paths:
        names = re.findall(r"\w+", re.sub(r"^L(\[.*?\])+", "", paths[-1]))
        return ".".join(name for name in names if name not in ("_modules", "_orig_mod", "__dict__")) or "the model"
    lines = re.findall(r'File "(?:.*/)?(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(lines[-1]) if lines else node.name
