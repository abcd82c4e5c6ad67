"""Divides the time in a Chrome trace among ops, so that each instant counts once."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastops.ops.core.registry import OPERATORS

Event = dict[str, Any]

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_PREFIX = "fastops::"


class Owner(NamedTuple):
    name: str
    is_ours: bool


@dataclass
class Usage:
    calls: int = 0
    microseconds: float = 0.0


class _Span(NamedTuple):
    start: float
    stop: float
    lane: Hashable  # a stream or a thread
    owner: Owner
    call: int  # The spans of one call share it.


def _is_our_kernel(op: Event) -> bool:
    name = op["name"]
    return name.startswith(_PREFIX) and bool(getattr(OPERATORS.get(name.removeprefix(_PREFIX)), "family", None))


def _does_work(op: Event) -> bool:
    """Unlike a composite or a node of autograd, which only call others."""
    return _is_our_kernel(op) or op["name"].startswith("aten::")


def _responsible_ops(events: list[Event]) -> Iterator[tuple[Event, Event]]:
    """Each host op, and what answers for it: the outermost of our kernels or ATen's ops around it, or itself."""
    ops = [event for event in events if event.get("cat") == "cpu_op"]
    outer: Event | None = None
    for op in sorted(ops, key=lambda op: (op["tid"], op["ts"], -op["dur"])):
        if outer and (outer["tid"] != op["tid"] or op["ts"] >= outer["ts"] + outer["dur"]):
            outer = None
        if not outer and _does_work(op):
            outer = op
        yield op, outer or op


def short_kernel_name(signature: str) -> str:
    """`void at::native::fill<4, float>(int)` is `fill`."""
    qualified = re.split(r"[<(]", signature.replace("(anonymous namespace)::", "").removeprefix("void "))[0]
    return qualified.rpartition("::")[2].strip() or signature


def _gpu_owner(event: Event, op: Event | None) -> Owner:
    if op and _is_our_kernel(op):
        return Owner(op["name"].removeprefix(_PREFIX), True)
    kernel = short_kernel_name(event["name"])
    if _PREFIX in event["name"]:  # A CUDA graph's kernels have no op.
        return Owner(f"kernel {kernel}", True)
    return Owner(f"{op['name']}: {kernel}" if op and op["name"].startswith("aten::") else kernel, False)


def _gpu_spans(events: list[Event], device_index: int) -> Iterator[_Span]:
    launchers = {op["args"].get("External id"): responsible for op, responsible in _responsible_ops(events)}
    launchers.pop(None, None)
    for event in events:
        details = event["args"] if event.get("cat") in _GPU_CATEGORIES else {}
        if details.get("device", details.get("inDevice")) == device_index:  # The latter, in a copy between GPUs.
            op = launchers.get(details.get("External id"))
            call = id(op if op and _is_our_kernel(op) else event)
            yield _Span(event["ts"], event["ts"] + event["dur"], details["stream"], _gpu_owner(event, op), call)


def _cpu_spans(events: list[Event]) -> Iterator[_Span]:
    for op, responsible in _responsible_ops(events):
        if op is responsible and _does_work(op):
            owner = Owner(op["name"].removeprefix(_PREFIX), _is_our_kernel(op))
            yield _Span(op["ts"], op["ts"] + op["dur"], op["tid"], owner, id(op))


def _without_waiting(spans: list[_Span]) -> Iterator[_Span]:
    """With programmatic dependent launch, a kernel starts before its predecessor ends, and waits for it."""
    free_at: dict[Hashable, float] = {}
    for span in sorted(spans, key=lambda span: span.start):
        start = max(span.start, free_at.get(span.lane, span.start))
        if span.stop > start:
            free_at[span.lane] = span.stop
            yield span._replace(start=start)


def _divide(all_spans: Iterable[_Span]) -> dict[Owner, Usage]:
    """Lanes that are busy at once get equal parts of that time."""
    spans = list(all_spans)
    usage: dict[Owner, Usage] = defaultdict(Usage)
    for owner, _ in {(span.owner, span.call) for span in spans}:
        usage[owner].calls += 1
    edges = [(*edge, span.owner) for span in _without_waiting(spans) for edge in ((span.start, 1), (span.stop, -1))]
    running, previous = Counter[Owner](), 0.0
    for moment, change, owner in sorted(edges):
        for active, count in running.items():
            usage[active].microseconds += (moment - previous) * count / running.total()
        running[owner] += change
        running, previous = +running, moment
    return dict(usage)


def gpu_usage(events: list[Event], device_index: int) -> dict[Owner, Usage]:
    return _divide(_gpu_spans(events, device_index))


def cpu_usage(events: list[Event]) -> dict[Owner, Usage]:
    return _divide(_cpu_spans(events))
