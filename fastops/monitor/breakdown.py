"""A profile's result: plain data, which a run log stores and a table shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fastops.ops.core.cost import Work


@dataclass(frozen=True)
class Row:
    name: str
    is_ours: bool
    calls: int
    milliseconds: float
    flops: int | None = None
    bytes: int | None = None
    bound: str | None = None  # "compute" or "memory": the ceiling that is nearer
    of_ceiling: float | None = None

    def rate(self) -> str:
        amount, unit = (self.flops, "FLOP/s") if self.flops and self.bound != "memory" else (self.bytes, "B/s")
        if not amount or not self.milliseconds:
            return ""
        per_second = amount / self.milliseconds * 1e3
        return f"{per_second / 1e12:.3g} T{unit}" if per_second >= 1e11 else f"{per_second / 1e9:.3g} G{unit}"

    def percent_of_ceiling(self) -> str:
        return "" if self.of_ceiling is None else f"{self.of_ceiling:.0%}"


def against_ceilings(
    calls: Sequence[Work], milliseconds: float, flop_rate: Callable[[torch.dtype], float], byte_rate: float
) -> tuple[str, float]:
    """The roofline: which ceiling binds these calls, and the least time that they could take over the time taken."""
    computing = [call.flops / flop_rate(call.dtype) if call.dtype else 0.0 for call in calls]
    moving = [call.bytes / byte_rate for call in calls]
    least_seconds = sum(map(max, computing, moving))
    return "compute" if sum(computing) > sum(moving) else "memory", least_seconds * 1e3 / milliseconds


def idle_milliseconds(rows: Sequence[Row], milliseconds: float) -> float:
    return max(milliseconds - sum(row.milliseconds for row in rows), 0.0)


def idle_label(is_gpu: bool) -> str:
    return "GPU idle" if is_gpu else "outside any op"


def table(rows: Sequence[Row], milliseconds: float, is_gpu: bool) -> str:
    """`milliseconds` is the whole time, of which the rows leave some idle."""
    width = max([len(row.name) for row in rows] + [20]) + 2

    def line(name: str, calls: object, time: float, rate: str = "", ceiling: str = "") -> str:
        return f"{name:<{width}}{calls:>7}{time:>11.3f}{time / milliseconds:>8.1%}{rate:>15}{ceiling:>12}".rstrip()

    time_heading = "GPU ms" if is_gpu else "CPU ms"
    lines = [f"{'':<{width}}{'calls':>7}{time_heading:>11}{'share':>8}{'rate':>15}{'of ceiling':>12}"]
    for heading, is_ours in (("fastops", True), ("not fastops", False)):
        members = [row for row in rows if row.is_ours == is_ours]
        lines.append(line(heading, sum(row.calls for row in members), sum(row.milliseconds for row in members)))
        for row in members:
            lines.append(line(f"  {row.name}", row.calls, row.milliseconds, row.rate(), row.percent_of_ceiling()))
    idle = idle_milliseconds(rows, milliseconds)
    return "\n".join([*lines, line(idle_label(is_gpu), "", idle), line("total", "", milliseconds)])
