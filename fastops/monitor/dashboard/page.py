"""Lays out one browser's page, and keeps it current."""

import math
from collections.abc import Sequence

from bokeh.document import Document
from bokeh.events import ConnectionLost
from bokeh.models import Column, CustomJS, Range1d, Row
from bokeh.models.widgets.inputs import TextInput

from fastops.monitor.dashboard import axes, markup, style
from fastops.monitor.dashboard.charts import Chart
from fastops.monitor.dashboard.quantities import Quantity, quantities
from fastops.monitor.dashboard.runs import Run, Runs
from fastops.monitor.dashboard.widgets import Legend, text_block
from fastops.monitor.series import Window

_REFRESH_MILLISECONDS = 1000
_MOST_CHARTS = 24
_FEW_CARDS = 3

# Bokeh would reconnect, and mix a new server's models with the old ones of the same ids.
_RELOAD_WHEN_BACK = """
document.getElementById("offline").hidden = false
const reload = (response) => response.ok && location.reload()
setInterval(() => fetch("static/js/bokeh.min.js", {method: "HEAD", cache: "no-store"}).then(reload, () => {}), 1000)
"""


class _Page:
    def __init__(self, runs: Runs) -> None:
        self._watched = runs
        self._runs: list[Run] = []
        self._charts: dict[Quantity, Chart] = {}
        self.steps = Range1d(min_interval=2)
        self._window: Window | None = None
        self._legend = Legend(self._draw)
        self._filter = TextInput(placeholder="filter the charts", width=180, margin=0, stylesheets=[style.CONTROLS])
        self._filter.on_change("value_input", lambda attribute, old, new: self._draw())
        self._cards, self._curves_heading, self._tables = text_block(), text_block(), text_block()
        self._cards.styles = {"max-height": "62vh", "overflow-y": "auto"}  # Many cards must not bury the curves.
        self._grid = Column(sizing_mode="stretch_width", styles={**style.GRID})
        controls = Row(children=[self._filter, *self._legend.buttons], spacing=6)
        title = text_block("<h1>fastops<small>training runs</small></h1>")
        parts = [title, self._cards, self._curves_heading, controls, self._legend.boxes, self._grid, self._tables]
        self.layout = Column(children=[*parts], spacing=12, sizing_mode="stretch_width")

    def refresh(self) -> None:
        self._runs = self._watched.poll()
        self._draw()

    def zoom(self, window: Window | None) -> None:
        """A closer look gets finer points."""
        # Rounding also has the range sent again, in case a refresh crossed the zoom on its way, and undid it.
        window = window and (math.floor(window[0]), math.ceil(window[1]))
        if window != self._window:  # Each chart reports the same zoom.
            self._window = window
            self._draw()

    def keep_readout(self, chart: Chart) -> None:
        for other in self._charts.values():
            if other is not chart:
                other.clear_readout()

    def _draw(self) -> None:
        shown = self._legend.shown(self._runs)
        self._write_cards(shown)
        self._arrange_charts()
        every_series = [series for run in shown for series in run.history.values.values() if series.steps]
        first, last = self._window or axes.step_span([series.steps[end] for series in every_series for end in (0, -1)])
        self.steps.update(start=first, end=last)
        for chart in self._charts.values():
            chart.draw(shown, self._window)

    def _write_cards(self, shown: Sequence[Run]) -> None:
        cards = f'<div class="cards{" many" * (len(shown) > _FEW_CARDS)}">{"".join(map(markup.card, shown))}</div>'
        self._cards.text = cards if self._runs else markup.waiting(self._watched.folders)
        tables = "".join(map(markup.op_table, shown))
        heading = "<h2>Where a step goes<small>the latest profile of each run</small></h2>"
        self._tables.text = f'{heading}<div class="cards wide">{tables}</div>' if tables else ""

    def _arrange_charts(self) -> None:
        logged = quantities([run.history for run in self._runs])
        text = self._filter.value_input.strip().casefold()
        matching = [quantity for quantity in logged if text in f"{quantity.title}\n{quantity.name}".casefold()]
        shown = matching[:_MOST_CHARTS]
        hint = "by step; point to read, drag to zoom, double-click to see all" if logged else "nothing is logged yet"
        left_out = f"{len(shown)} of {len(logged)}, " * (len(shown) < len(logged))
        self._curves_heading.text = f"<h2>Curves<small>{left_out}{hint}</small></h2>"
        if shown != list(self._charts):
            self._charts = {q: self._charts.get(q) or Chart(q, self) for q in shown}
            self._grid.children = [chart.panel for chart in self._charts.values()]


def show(runs: Runs, document: Document) -> None:
    page = _Page(runs)
    page.refresh()
    document.title, document.template = "fastops", style.TEMPLATE  # type: ignore[assignment]
    document.config.update(reconnect_session=False, notify_connection_status=False)
    document.js_on_event(ConnectionLost, CustomJS(code=_RELOAD_WHEN_BACK))
    document.add_root(page.layout)
    document.add_periodic_callback(page.refresh, _REFRESH_MILLISECONDS)
