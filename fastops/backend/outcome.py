"""What the backend did."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    what: str  # a rewrite's name, or that of a call which is left
    where: str  # the module, or else the function
    reason: str = ""


@dataclass(repr=False)
class Report:
    """Printing it groups the entries that fared alike."""

    graphs: int = 0
    rewritten: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)  # calls for which fastops has a kernel
    on_pytorch: Counter[str] = field(default_factory=Counter)  # the other calls that compute something
    float8: list[Entry] = field(default_factory=list)
    not_float8: list[Entry] = field(default_factory=list)  # the other linear layers, under that option

    def extend(self, other: "Report") -> None:
        self.graphs += other.graphs
        self.rewritten += other.rewritten
        self.left += other.left
        self.on_pytorch += other.on_pytorch
        self.float8 += other.float8
        self.not_float8 += other.not_float8

    def __repr__(self) -> str:
        graphs = f"{self.graphs} graph{'s' * (self.graphs != 1)}"
        lines = [f"The fastops backend made {len(self.rewritten)} rewrites in {graphs}"]
        sections = {"Rewritten:": self.rewritten, "Left:": self.left}
        for title, entries in {**sections, "In FP8:": self.float8, "Not in FP8:": self.not_float8}.items():
            lines += [title, *_rows(entries)] if entries else []
        if self.on_pytorch:
            counts = ", ".join(f"{count} {name}" for name, count in self.on_pytorch.most_common())
            lines.append(f"Other calls on PyTorch: {counts}")
        return "\n".join(lines)


def _rows(entries: list[Entry]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for what, where, reason in entries:
        groups.setdefault((what, reason), []).append(where)
    return [
        f"{len(places):5} {what} ({places[0]}{', ...' * (len(places) > 1)}){': ' * bool(reason)}{reason}"
        for (what, reason), places in groups.items()
    ]


history = Report()


def report(*, clear: bool = False) -> Report:
    """Of every graph that the backend has compiled in this process. With `clear`, the next report starts from here."""
    copy = Report()
    copy.extend(history)
    if clear:
        vars(history).update(vars(Report()))
    return copy
