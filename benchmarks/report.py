"""What a race leaves: its result, the suite's file and a line of output."""

import functools
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Samples, host_microseconds, medians

OURS = "fastops"


@dataclass
class Result:
    name: str
    group: str
    flops: float
    bytes: float
    milliseconds: dict[str, float]  # the medians
    peak_mib: dict[str, float] = field(default_factory=dict)
    spread: dict[str, list[float]] = field(default_factory=dict)  # the shortest and the longest time
    errors: dict[str, float] = field(default_factory=dict)  # our distance from each result, as a share of its norm
    saved_mib: dict[str, float] = field(default_factory=dict)  # kept for backward

    @classmethod
    def of(
        cls, name: str, samples: Samples, group: str = "", flops: float = 0, bytes: float = 0, **rest: Any
    ) -> "Result":
        times = {who: round(ms, 5) for who, ms in medians(samples).items()}
        spread = {who: [round(min(each), 5), round(max(each), 5)] for who, each in samples.items()}
        return cls(name, group, flops, bytes, times, spread=spread, **rest)

    @property
    def peers(self) -> list[str]:
        return [who for who in self.milliseconds if who != OURS]

    def speedup(self, peer: str) -> float:
        return self.milliseconds[peer] / self.milliseconds[OURS]

    def rate(self) -> tuple[str, str]:
        """Our figure, and its unit. Both are empty if the race states no work."""
        ours = self.milliseconds[OURS]
        if self.flops:
            return f"{self.flops / ours / 1e9:.0f}", "TFLOP/s"
        return (f"{self.bytes / ours / 1e9:.2f}", "TB/s") if self.bytes else ("", "")


def mean_speedups(results: Sequence[Result]) -> dict[str, float]:
    """The geometric mean against each peer that is in all the races."""
    peers = [who for who in results[0].peers if all(who in each.milliseconds for each in results)]
    return {who: statistics.geometric_mean(each.speedup(who) for each in results) for who in peers}


@functools.cache
def _setting() -> dict[str, Any]:
    if not torch.cuda.is_available():  # a dry run
        return {"card": "none", "torch": torch.__version__}
    host = round(host_microseconds(), 1)
    return {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "host_microseconds": host}


def save_report(path: Path, report: dict[str, Any]) -> None:
    """Beside the figures stands what they were measured on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(_setting() | report, indent=1) + "\n")


def save_results(path: Path, results: Sequence[Result], profiles: Sequence[str] | None = None) -> None:
    """Called after each race, so that a suite which is cut short keeps what it has."""
    save_report(path, {"results": [asdict(result) for result in results]})
    if profiles:
        path.with_suffix(".txt").write_text("\n\n".join(profiles) + "\n")


def load_results(path: Path) -> list[Result]:
    return [Result(**each) for each in json.loads(path.read_text())["results"]]


def table_row(result: Result) -> str:
    figure, unit = result.rate()
    peers = "  ".join(f"{result.speedup(who):5.2f}x {who}" for who in result.peers)
    return f"{result.name:<50}{result.milliseconds[OURS]:9.4f} ms  {figure:>5} {unit:<8}{peers}"


def group_rows(results: Sequence[Result]) -> Iterator[str]:
    for group in dict.fromkeys(result.group for result in results if result.group):
        means = mean_speedups([result for result in results if result.group == group])
        yield f"{'geometric mean, ' + group:<78}" + "  ".join(f"{mean:5.2f}x {who}" for who, mean in means.items())
