"""One quantity's chart, with a curve for each run."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from bokeh.events import DoubleTap, MouseLeave, MouseMove, RangesUpdate, Tap
from bokeh.models import Column, ColumnDataSource, LinearScale, Range1d, Row
from bokeh.models.annotations.geometry import Span
from bokeh.models.dom import HTML
from bokeh.models.widgets.groups import CheckboxGroup

from fastops.monitor.dashboard import axes, markup, style
from fastops.monitor.dashboard.quantities import Quantity
from fastops.monitor.dashboard.runs import Run
from fastops.monitor.dashboard.widgets import text_block
from fastops.monitor.series import Curve, Series, Window

_MOST_POINTS = 500  # about one for each pixel
_FEW_POINTS = 30
_MARK_HEIGHT = 0.96  # of the frame


def _line(curve: Curve) -> dict[str, np.ndarray]:
    """The band is one outline: along the highs, and back along the lows."""
    band = {"band_step": np.append(curve.step, curve.step[::-1]), "band": np.append(curve.high, curve.low[::-1])}
    return {"step": curve.step, "mean": curve.mean, **band}


class Page(Protocol):
    steps: Range1d

    def zoom(self, window: Window | None) -> None: ...

    def keep_readout(self, chart: "Chart") -> None: ...


class Chart:
    """All runs share four renderers, since a browser is slow to build one for each."""

    def __init__(self, quantity: Quantity, page: Page) -> None:
        self._quantity, self._page = quantity, page
        self._runs: Sequence[Run] = []
        self._window: Window | None = None
        self._curves: dict[Run, tuple[int, Curve]] = {}  # with the revision of the series that each was made from
        self._is_log = self._was_tapped = False
        log_box = CheckboxGroup(labels=["log"], margin=0, stylesheets=[style.CONTROLS])  # A Checkbox has no <label>.
        log_box.on_change("active", self._change_scale)
        self._readout = HTML(html="")
        heading = text_block(markup.chart_heading(quantity))
        self._heading = Row(children=[heading, log_box], sizing_mode="stretch_width")
        self.panel = Column(sizing_mode="stretch_width", styles={**style.PANEL}, stylesheets=[style.SHEET])
        self.panel.update(elements=[self._readout], css_classes=["chart"], name=markup.valid(quantity.title))
        self._build_plot()
        self.panel.children = [self._heading, self._plot]

    def draw(self, runs: Sequence[Run], window: Window | None) -> None:
        """`runs` are those that are shown, and `window` is the steps that the user has zoomed to."""
        logged = self._logged(runs)
        runs = list(logged)
        reusable = self._curves if window == self._window else {}
        has_same_rows, self._runs, self._window = runs == list(self._curves), runs, window
        stale = [run for run in runs if run not in reusable or reusable[run][0] != logged[run].revision]
        if has_same_rows and not stale:
            return
        self._curves = {run: self._curve(logged[run]) if run in stale else reusable[run] for run in runs}
        curves = [curve for _, curve in self._curves.values()]
        lines = [{**_line(curve), "color": run.color} for run, curve in zip(runs, curves, strict=True)]
        if has_same_rows and len(stale) < len(runs):  # Runs that have stopped are not sent again.
            rows = [runs.index(run) for run in stale]
            self._lines.patch({column: [(row, lines[row][column]) for row in rows] for column in self._lines.data})
        else:
            self._lines.data = {column: [line[column] for line in lines] for column in self._lines.data}
        self._bands.fill_alpha = 0.5 / max(len(runs), 3)  # Many bands would add up to mud.
        self._draw_markers(curves)
        low, high = axes.value_span(curves, window, self._is_log, self._quantity.from_zero and not window)
        self._plot.y_range.update(start=low, end=high)

    def clear_readout(self) -> None:
        self._cursor.location, self._readout.html = None, ""

    def _logged(self, runs: Sequence[Run]) -> dict[Run, Series]:
        return {run: series for run in runs if (series := self._quantity.series(run.history))}

    def _curve(self, series: Series) -> tuple[int, Curve]:
        curve, scale = series.thinned(_MOST_POINTS, self._window, only_positive=self._is_log), self._quantity.scale
        return series.revision, curve._replace(mean=curve.mean * scale, low=curve.low * scale, high=curve.high * scale)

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
        plot = self._plot = axes.empty_plot(self._page.steps, self._is_log)
        self._bands = plot.patches("band_step", "band", source=self._lines, fill_color="color", line_color=None).glyph
        plot.multi_line("step", "mean", source=self._lines, color="color", line_width=1.6)
        plot.scatter("step", "value", source=self._dots, color="color", size=5)
        plot.extra_y_ranges, plot.extra_y_scales = {"frame": Range1d(start=0, end=1)}, {"frame": LinearScale()}
        cross = {"marker": "x", "size": 8, "line_width": 2}
        plot.scatter("step", _MARK_HEIGHT, source=self._marks, y_range_name="frame", color="color", **cross)
        self._cursor = Span(dimension="height", line_color=style.MUTED, line_dash="dotted")
        plot.add_layout(self._cursor)
        plot.on_event(RangesUpdate, lambda event: self._page.zoom((event.x0, event.x1)))
        plot.on_event(DoubleTap, lambda: self._page.zoom(None))
        plot.on_event(MouseMove, self._read_out)
        plot.on_event(Tap, self._read_out)  # A touch screen has no hover.
        plot.on_event(MouseLeave, self._leave)

    def _change_scale(self, attribute: str, old: list[int], active: list[int]) -> None:
        self._is_log = bool(active)
        self._build_plot()
        self._curves = {}
        self.draw(self._runs, self._window)
        self.panel.children = [self._heading, self._plot]

    def _read_out(self, event: Any) -> None:
        """From the logs: a HoverTool knows only the thinned points, and shows a tooltip for each curve."""
        logged = self._logged(self._runs)
        if not logged or event.x is None:
            return
        self._was_tapped = isinstance(event, Tap)
        self._page.keep_readout(self)
        step = min((series.nearest(event.x)[0] for series in logged.values()), key=lambda step: abs(step - event.x))
        readings = {run: series.nearest(step) for run, series in logged.items()}
        self._cursor.location, self._readout.html = step, markup.readout(step, readings, self._quantity.scale)

    def _leave(self) -> None:
        if not self._was_tapped:  # A finger leaves as soon as it has tapped.
            self.clear_readout()
        self._was_tapped = False
