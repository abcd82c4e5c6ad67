"""Takes one graph, and the checkpointed regions in it, from Dynamo's spelling to our layers."""

import re
from collections.abc import Sequence
from contextlib import suppress

from torch import fx
from torch.fx import Node

from fastops import toolchain
from fastops.backend import activations, boundary, products, reading  # noqa: F401  (products registers its rules)
from fastops.backend.catalog import Rewrite
from fastops.backend.graph import Graph
from fastops.backend.outcome import Entry, Report
from fastops.backend.simplify import simplify
from fastops.backend.values import Leave, NoGain, is_float, name_of
from fastops.backend.vocabulary import PRODUCTS
from fastops.backend.writes import bodies_of

_REGIONS = ("tag_activation_checkpoint",)
# Calls that are worth a line in the report if they stay PyTorch's.
_HEAVY = re.compile(r"linear|.*mm|matmul|einsum|sdpa|.*attention.*|conv.*|.*_norm|cross_entropy|nll_loss")


class Passes:
    def __init__(self, rewrites: Sequence[Rewrite], skipped: Sequence[Rewrite]) -> None:
        self.rewrites, self.report = rewrites, Report(graphs=1)
        self.skipped = {op: rewrite.name for rewrite in skipped for op in rewrite.ops}
        self.missed: list[Entry] = []  # left for another reason than that PyTorch is as fast

    def run(self, graph: Graph) -> None:
        reading.read(graph)
        marks = boundary.mark(graph)
        simplify(graph, graph.fx.nodes)
        for node in list(graph.fx.nodes):
            if graph.ops.get(node) in activations.ANCHORS:
                with suppress(Leave):
                    simplify(graph, graph.apply(activations.recognise, node) or ())
        for node in graph.fx.nodes:
            self._enter(graph, node)

        reasons: dict[Node, tuple[str, Leave]] = {}
        for rewrite in self.rewrites:
            for node in list(graph.fx.nodes):
                if graph.ops.get(node) in rewrite.ops:
                    try:
                        self._apply(graph, rewrite, node)
                    except Leave as reason:
                        reasons.setdefault(node, (rewrite.name, reason))
        boundary.settle(graph, marks)
        for node in graph.fx.nodes:
            self._record(graph, node, *reasons.get(node, ("", None)))
        graph.fx.lint()
        graph.module.recompile()

    def _apply(self, graph: Graph, rewrite: Rewrite, node: Node) -> None:
        entry = Entry(rewrite.name, _place(node))
        if (changed := graph.apply(rewrite.rule, node)) is not None:
            simplify(graph, changed)
            self.report.rewritten.append(entry)
            toolchain.expect("copy", *rewrite.kernels)

    def _enter(self, graph: Graph, node: Node) -> None:
        bodies = bodies_of(graph.module, node)
        if (
            len(bodies) == 1
            and getattr(node.target, "__name__", "") in _REGIONS
            and len(node.all_input_nodes[0].users) == 1
        ):
            inner = Graph(bodies[0], graph.states[node], graph.inductor, graph)
            pairs = zip(inner.fx.find_nodes(op="placeholder"), node.args[1:], strict=True)
            inner.arguments = {own: boundary.unmarked(given) for own, given in pairs}
            self.run(inner)
        elif bodies:
            self.report.on_pytorch[getattr(node.target, "__name__", "subgraph")] += 1

    def _record(self, graph: Graph, node: Node, rewrite: str, reason: Leave | None) -> None:
        op = graph.ops.get(node)
        name = op if isinstance(op, str) and op not in ("pointwise", "other") else name_of(node)[1]
        if callable(op) or not name or graph.is_view(node) or name in ("item", "getitem"):
            return
        if reason is None and _HEAVY.fullmatch(name) and (op is None or op in PRODUCTS or op in self.skipped):
            reason = self._default_reason(graph, node)
        if reason is None:
            self.report.on_pytorch.update([name] * is_float(node))
            return
        self.report.left.append(Entry(rewrite or name, _place(node), str(reason)))
        if not isinstance(reason, NoGain):
            self.missed.append(self.report.left[-1])

    def _default_reason(self, graph: Graph, node: Node) -> Leave:
        if node in graph.why_opaque:
            return Leave(graph.why_opaque[node])
        if graph.ops.get(node) in self.skipped:
            return NoGain(f"{self.skipped[graph.ops[node]]} is skipped")
        return NoGain("it is no part of a layer that fastops fuses")


def _place(node: Node) -> str:
    """The module's name in the model, or else the line's."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path.startswith("L[")]
    if paths:
        names = re.findall(r"\w+", re.sub(r"^L(\[.*?\])+", "", paths[-1]))
        return ".".join(name for name in names if name not in ("_modules", "_orig_mod", "__dict__")) or "the model"
    lines = re.findall(r'File "(?:.*/)?(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(lines[-1]) if lines else node.name


def functions_in(module: fx.GraphModule) -> set[str]:
    """Those of fastops that it calls, by their full names."""
    nodes = [node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes]
    targets = [node.target for node in nodes if getattr(node.target, "__module__", "").startswith("fastops.")]
    return {f"{target.__module__}.{target.__name__}" for target in targets if not isinstance(target, str)}
