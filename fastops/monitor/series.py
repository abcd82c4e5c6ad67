"""One quantity of one run, by step."""

import itertools
import math
from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

Window = tuple[float, float]

_REVISIONS = itertools.count()


class Curve(NamedTuple):
    """Each point stands for a bin of neighbouring finite values. The extremes keep a spike from being lost."""

    step: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    not_finite: np.ndarray  # the steps to mark


def _bin_starts(count: int, most: int) -> np.ndarray:
    return np.arange(0, count, max(-(-count // most), 1))


class Series:
    """The steps are in order. Values of the same step stay in the order in which they were logged."""

    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")
        self.revision = next(_REVISIONS)  # Each change takes one that no series has had.

    def extend(self, steps: np.ndarray, values: np.ndarray) -> None:
        self.revision = next(_REVISIONS)
        keep = bisect_right(self.steps, steps.min())
        steps, values = np.append(self.steps[keep:], steps), np.append(self.values[keep:], values)
        order = steps.argsort(kind="stable")
        self.steps[keep:], self.values[keep:] = array("d", steps[order].tobytes()), array("d", values[order].tobytes())

    def drop(self, first: float, last: float = math.inf) -> None:
        self.revision = next(_REVISIONS)
        dropped = slice(bisect_left(self.steps, first), bisect_right(self.steps, last))
        del self.steps[dropped], self.values[dropped]

    def nearest(self, step: float) -> tuple[float, float]:
        """The logged step that is nearest, and its latest value."""
        after = bisect_left(self.steps, step)
        found = min(self.steps[max(after - 1, 0) : after + 1], key=lambda logged: abs(logged - step))
        return found, self.values[bisect_right(self.steps, found) - 1]

    def thinned(self, most: int, window: Window | None = None, only_positive: bool = False) -> Curve:
        """At most `most` points and as many marks. `only_positive` is for a log scale."""
        shown = slice(None)
        if window:  # The line goes on to the edges.
            shown = slice(max(bisect_left(self.steps, window[0]) - 1, 0), bisect_right(self.steps, window[1]) + 1)
        steps, values = np.asarray(self.steps)[shown], np.asarray(self.values)[shown]
        is_finite = np.isfinite(values)
        marks = steps[~is_finite]
        is_drawn = is_finite & (values > 0) if only_positive else is_finite
        steps, values = steps[is_drawn], values[is_drawn]
        starts = _bin_starts(len(steps), most)
        counts = np.diff(starts, append=len(steps))
        # Marks are binned by step, so that a lone one is not lost beside a long stretch.
        _, firsts = np.unique((marks - marks[:1]) * most // (np.ptp(marks) + 1 if len(marks) else 1), return_index=True)
        return Curve(
            step=np.add.reduceat(steps, starts) / counts,
            mean=np.add.reduceat(values, starts) / counts,
            low=np.minimum.reduceat(values, starts),
            high=np.maximum.reduceat(values, starts),
            not_finite=marks[firsts],
        )
