"""One quantity's chart, with a curve for each run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from bokeh.events import DoubleTap, MouseLeave, MouseMove, RangesUpdate, Tap
from bokeh.models import Checkbox, Column, ColumnDataSource, LinearScale, Range1d, Row, Span
from bokeh.models.dom import HTML

from fastops.monitor.dashboard import axes, markup, style
from fastops.monitor.dashboard.quantities import Quantity
from fastops.monitor.dashboard.runs import Run
from fastops.monitor.dashboard.widgets import text_block
from fastops.monitor.series import Curve, Window

_MOST_POINTS = 500  # about one for each pixel
_FEW_POINTS = 30
_MARK_HEIGHT = 0.96  # of the frame


def _line(curve: Curve) -> dict[str, np.ndarray]:
    """The band is one outline: along the highs, and back along the lows."""
    band = {"band_step": np.append(curve.step, curve.step[::-1]), "band": np.append(curve.high, curve.low[::-1])}
    return {"step": curve.step, "mean": curve.mean, **band}


class Chart:
    """All runs share four renderers, since a browser is slow to build one for each."""

    def __init__(self, quantity: Quantity, steps: Range1d, zoom: Callable[[Window | None], None]) -> None:
        self._quantity, self._steps, self._zoom = quantity, steps, zoom
        self._runs: Sequence[Run] = []
        self._window: Window | None = None
        self._curves: dict[Run, tuple[int, Curve]] = {}  # with the revision of the history that each was made from
        self._is_log = Checkbox(label="log", margin=0, stylesheets=[style.CONTROLS])
        self._is_log.on_change("active", self._change_scale)
        self._readout = HTML(html="")
        self._heading = Row(text_block(markup.chart_heading(quantity)), self._is_log, sizing_mode="stretch_width")
        self.panel = Column(sizing_mode="stretch_width", styles={**style.PANEL}, stylesheets=[style.SHEET])
        self.panel.update(elements=[self._readout], css_classes=["chart"], name=markup.valid(quantity.title))
        self._build_plot()

    def draw(self, runs: Sequence[Run], window: Window | None) -> None:
        """`runs` are those that are shown, and `window` is the steps that the user has zoomed to."""
        runs = [run for run in runs if self._quantity.series(run.history)]
        if window != self._window:
            self._curves = {}
        earlier, self._runs, self._window = self._curves, runs, window
        changed = [run for run in runs if run not in earlier or earlier[run][0] != run.history.revision]
        self._curves = {run: self._curve(run) if run in changed else earlier[run] for run in runs}
        curves = [curve for _, curve in self._curves.values()]
        if not changed and list(earlier) == runs and runs:
            return
        lines = [{**_line(curve), "color": run.color} for run, curve in zip(runs, curves, strict=True)]
        columns = list(self._lines.data)
        if list(earlier) == runs and runs:  # Finished runs are not sent again.
            rows = [runs.index(run) for run in changed]
            self._lines.patch({column: [(row, lines[row][column]) for row in rows] for column in columns})
        else:
            self._lines.data = {column: [line[column] for line in lines] for column in columns}
        self._draw_markers(curves)
        from_zero = self._quantity.from_zero and not window
        steps: Any = self._steps
        low, high = axes.value_span(curves, window or (steps.start, steps.end), self._is_log.active, from_zero)
        self._plot.y_range.update(start=low, end=high)

    def _curve(self, run: Run) -> tuple[int, Curve]:
        series, scale = self._quantity.series(run.history), self._quantity.scale
        assert series
        curve = series.thinned(_MOST_POINTS, self._window, only_positive=self._is_log.active)
        return run.history.revision, curve._replace(
            mean=curve.mean * scale, low=curve.low * scale, high=curve.high * scale
        )

    def _draw_markers(self, curves: Sequence[Curve]) -> None:
        dots: dict[str, list[Any]] = {"step": [], "value": [], "color": []}
        marks: dict[str, list[Any]] = {"step": [], "color": []}
        for run, curve in zip(self._runs, curves, strict=True):
            if len(curve.step) <= _FEW_POINTS:  # One point makes no line.
                dots["step"] += curve.step.tolist()
                dots["value"] += curve.mean.tolist()
                dots["color"] += [run.color] * len(curve.step)
            marks["step"] += curve.not_finite.tolist()
            marks["color"] += [run.color] * len(curve.not_finite)
        self._dots.data, self._marks.data = dots, marks

    def _build_plot(self) -> None:
        def source(name: str, *columns: str) -> Any:
            return ColumnDataSource({column: [] for column in (*columns, "color")}, name=name)

        self._lines = source("lines", "step", "mean", "band_step", "band")
        self._dots, self._marks = source("dots", "step", "value"), source("marks", "step")
        plot = self._plot = axes.empty_plot(self._steps, self._is_log.active)
        plot.patches("band_step", "band", source=self._lines, fill_color="color", fill_alpha=0.15, line_color=None)
        plot.multi_line("step", "mean", source=self._lines, color="color", line_width=1.6)
        plot.scatter("step", "value", source=self._dots, color="color", size=5)
        plot.extra_y_ranges, plot.extra_y_scales = {"frame": Range1d(0, 1)}, {"frame": LinearScale()}
        cross = {"marker": "x", "size": 8, "line_width": 2}
        plot.scatter("step", _MARK_HEIGHT, source=self._marks, y_range_name="frame", color="color", **cross)
        self._cursor = Span(dimension="height", line_color=style.MUTED, line_dash="dotted")
        plot.add_layout(self._cursor)
        plot.on_event(RangesUpdate, lambda event: self._zoom((event.x0, event.x1)))
        plot.on_event(DoubleTap, lambda: self._zoom(None))
        plot.on_event(MouseMove, self._read_out)
        plot.on_event(Tap, self._read_out)  # A touch screen has no hover.
        plot.on_event(MouseLeave, self._clear_readout)
        self.panel.children = [self._heading, plot]

    def _change_scale(self, attribute: str, old: bool, new: bool) -> None:
        self._build_plot()
        self._curves = {}
        self.draw(self._runs, self._window)

    def _read_out(self, event: Any) -> None:
        """From the logs: a HoverTool knows only the thinned points, and shows a tooltip for each curve."""
        logged = {run: series for run in self._runs if (series := self._quantity.series(run.history))}
        if not logged or event.x is None:
            return
        step = min((series.nearest(event.x)[0] for series in logged.values()), key=lambda step: abs(step - event.x))
        readings = {run: series.nearest(step) for run, series in logged.items()}
        self._cursor.location, self._readout.html = step, markup.readout(step, readings, self._quantity.scale)

    def _clear_readout(self) -> None:
        self._cursor.location, self._readout.html = None, ""
