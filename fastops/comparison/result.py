"""What compare found."""

from dataclasses import dataclass

from fastops import backend
from fastops.monitor.breakdown import Row
from fastops.patching import Report

_MOST_ROWS = 5
_ROUNDING_EXPLAINS = 4  # times the noise


@dataclass(frozen=True)
class Side:
    loss: float
    milliseconds: float
    peak_mib: float | None  # beyond what was in use before the step; None off CUDA


@dataclass(frozen=True, repr=False)
class Comparison:
    """A difference of gradients is the norm of the difference over the norm of the stock ones, or None without any."""

    device: str
    stock: Side
    patched: Side
    gradient_difference: float | None
    gradient_noise: float | None  # the same, for a stock run whose layers round otherwise
    worst_gradient: tuple[str, float] | None  # the parameter that adds most to the difference, and its own
    share_ours: float  # of the time in which the device was busy
    left_on_pytorch: list[Row]  # the heaviest first
    better_skipped: dict[str, float]  # for each such family, the milliseconds without it
    fallbacks: list[str]
    report: Report | backend.Report
    compiled: Side | None = None  # the default backend, where `patched` is ours; its loss is with dropout on

    @property
    def speedup(self) -> float:
        return self.stock.milliseconds / self.patched.milliseconds

    @property
    def loss_difference(self) -> float:
        return abs(self.patched.loss - self.stock.loss) / (abs(self.stock.loss) or 1)

    @property
    def agrees(self) -> bool:
        """Whether rounding explains the difference of the gradients."""
        return (self.gradient_difference or 0) <= _ROUNDING_EXPLAINS * (self.gradient_noise or 0)

    def __repr__(self) -> str:
        return "\n".join([f"fastops.compare on {self.device}", *self._table(), *self._gradients(), *self._advice()])

    def _table(self) -> list[str]:
        stock, patched = self.stock, self.patched
        rows = [
            ("", "stock", "backend" if self.compiled else "patched", ""),
            ("loss", f"{stock.loss:.6g}", f"{patched.loss:.6g}", f"differs by {self.loss_difference:.1e} of it"),
            ("time, ms", f"{stock.milliseconds:.2f}", f"{patched.milliseconds:.2f}", f"{self.speedup:.2f}x as fast"),
        ]
        if stock.peak_mib is not None and patched.peak_mib is not None:
            rows.append(("peak memory, MiB", f"{stock.peak_mib:.0f}", f"{patched.peak_mib:.0f}", ""))
        lines = [f"{name:<17}{first:>11}{second:>11}   {remark}".rstrip() for name, first, second, remark in rows]
        if peer := self.compiled:
            memory = "" if peer.peak_mib is None else f" and {peer.peak_mib:.0f} MiB"
            ratio = peer.milliseconds / patched.milliseconds
            lines.append(f"The default backend takes {peer.milliseconds:.2f} ms{memory}: ours is {ratio:.2f}x as fast.")
        return lines

    def _gradients(self) -> list[str]:
        if self.worst_gradient is None:
            return ["The step gave no gradients."]
        name, difference = self.worst_gradient
        return [
            f"Gradients differ by {self.gradient_difference:.1e} of their norm, with dropout off.",
            f"The largest part is in {name}, which differs by {difference:.1e} of its own.",
            f"Rounding alone moves the stock ones by {self.gradient_noise:.1e},"
            f" so the difference is {'as expected' if self.agrees else 'MORE THAN EXPECTED'}.",
        ]

    def _advice(self) -> list[str]:
        if self.patched.peak_mib is None:
            lines = [
                f"Off CUDA no kernel runs, so times say little. Our ops take {self.share_ours:.0%} of all ops' time."
            ]
        else:
            lines = [f"Our kernels take {self.share_ours:.0%} of the GPU's busy time."]
        if self.left_on_pytorch:
            lines.append("The heaviest work left on PyTorch:")
            lines += [f"{row.milliseconds:9.2f} ms  {row.name}" for row in self.left_on_pytorch[:_MOST_ROWS]]
        if self.fallbacks:
            lines += ["Fell back:", *[f"    {message}" for message in self.fallbacks]]
        for family, milliseconds in self.better_skipped.items():
            lines.append(f'Better skipped: with skip=["{family}"] the step takes {milliseconds:.2f} ms.')
        return lines if self.better_skipped or self.compiled else [*lines, "No family is better skipped."]
