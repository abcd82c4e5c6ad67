"""An empty plot, and the span of its axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from bokeh.models import CustomJSTickFormatter, NoOverlap, Range1d
from bokeh.plotting import figure

from fastops.monitor.dashboard import style
from fastops.monitor.series import Curve, Window

_LARGEST = 1e300  # so that a span is finite
_FLAT = 1e-9  # A smaller relative change is rounding.
_PADDING = 0.08

# Every digit that a tick has, so that no two labels are alike. Bokeh's own formatters round, or write 4.000e+5.
_TICK_LABEL = """
const size = Math.max(...ticks.map(Math.abs)), smallest = Math.min(...ticks.map((tick) => Math.abs(tick) || 1))
const isCompact = size >= 1e4 && ticks.every((tick) => Number(tick.toPrecision(3)) == tick)
const notation = tick && (size >= 1e15 || smallest < 1e-4) ? "scientific" : isCompact ? "compact" : "standard"
return new Intl.NumberFormat("en", {notation, maximumSignificantDigits: 13}).format(tick + 0).replace("E", "e")
"""


def empty_plot(steps: Range1d, is_log: bool) -> Any:
    options: dict[str, Any] = {
        "x_range": steps,
        "y_range": Range1d(),
        "y_axis_type": "log" if is_log else "linear",
    }
    plot: Any = figure(height=190, sizing_mode="stretch_width", tools="xbox_zoom", **options)
    plot.update(outline_line_color=None, toolbar_location=None, min_border_left=52, min_border_right=22)
    plot.styles = {"clip-path": "inset(0 0 0 2px)"}  # At a fractional pixel ratio, Bokeh leaves specks on that edge.
    for axis in plot.axis:
        axis.update(axis_line_color=None, major_tick_line_color=None, minor_tick_line_color=None)
        axis.update(major_label_text_color=style.MUTED, major_label_text_font=style.FONT)
        axis.update(formatter=CustomJSTickFormatter(code=_TICK_LABEL), major_label_policy=NoOverlap())
        axis.ticker.update(desired_num_ticks=4, mantissas=[1, 2, 5])
    plot.xgrid.visible, plot.ygrid.grid_line_color = False, style.RULE
    plot.xaxis.ticker.min_interval = 1
    return plot


def step_span(steps: Sequence[float]) -> Window:
    first, last = min(steps, default=0), max(steps, default=0)
    padding = 0.02 * (last - first) or 1
    return first - padding, last + padding


def _heights(curve: Curve, window: Window | None) -> np.ndarray:
    """Of the points in the window, and of the line where it crosses the edges."""
    if not window or not len(curve.step):
        return np.append(curve.low, curve.high)
    is_inside = (window[0] <= curve.step) & (curve.step <= window[1])
    edges = [edge for edge in window if curve.step[0] < edge < curve.step[-1]]
    return np.concatenate([curve.low[is_inside], curve.high[is_inside], np.interp(edges, curve.step, curve.mean)])


def value_span(curves: Sequence[Curve], window: Window | None, is_log: bool, from_zero: bool) -> Window:
    """Bokeh's own range stands still once the user has zoomed."""
    values = np.concatenate([[], *(_heights(curve, window) for curve in curves)]).clip(-_LARGEST, _LARGEST)
    if not len(values):
        return (1, 10) if is_log else (0, 1)
    low, high = map(np.log10 if is_log else float, (values.min(), values.max()))
    starts_at_zero = from_zero and not is_log and low >= 0
    low = 0 if starts_at_zero else low
    size = max(abs(low), abs(high), is_log)
    padding = _PADDING * (high - low if high - low > _FLAT * size else size or 1)
    low, high = low - padding * (not starts_at_zero), high + padding
    return (10 ** max(low, -300), 10 ** min(high, 300)) if is_log else (low, high)
