"""Lays out one browser's page, and keeps it current."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from bokeh.document import Document
from bokeh.events import DoubleTap, RangesUpdate, Reset
from bokeh.models import Column, CustomJS, DataRange1d, GridBox

from fastops.monitor.dashboard import markup, style
from fastops.monitor.dashboard.charts import Chart, Quantity, quantities, text_block
from fastops.monitor.dashboard.markup import Run
from fastops.monitor.history import History

_REFRESH_MILLISECONDS = 1000
_MOST_CHARTS = 32


def _runs(histories: Sequence[History]) -> list[Run]:
    names = [history.name for history in histories]
    return [
        Run(history, history.name if names.count(history.name) == 1 else f"{history.name} ({history.folder})", color)
        for history, color in zip(histories, itertools.cycle(style.RUN_COLORS))
    ]


class _Page:
    def __init__(self, histories: Sequence[History]) -> None:
        self._histories = histories
        self._charts: dict[Quantity, Chart] = {}
        self._drawn_revisions: dict[int, int] = {}
        self._steps = DataRange1d(range_padding=0.02)
        self._window: tuple[float, float] | None = None
        self._cards, self._curves_heading, self._tables = text_block(), text_block(), text_block()
        self._grid = GridBox(cols="minmax(0, 1fr)", spacing=12, sizing_mode="stretch_width")  # type: ignore[arg-type]
        title = text_block("<h1>fastops<small>training runs</small></h1>")
        tables_heading = text_block("<h2>Where a step goes<small>the latest profile of each run</small></h2>")
        self.layout = Column(
            children=[title, self._cards, self._curves_heading, self._grid, tables_heading, self._tables],
            spacing=12,
            sizing_mode="stretch_width",
        )

    def refresh(self) -> None:
        for history in self._histories:
            history.poll()
        runs = _runs(self._histories)

        def each(render: Callable[[Run], str]) -> str:
            return "".join(map(render, runs))

        self._cards.text = f'<div class="cards">{each(markup.card)}</div>'
        self._tables.text = f'<div class="cards wide">{each(markup.op_table)}</div>'
        self._arrange_charts(runs)
        for index, history in enumerate(self._histories):
            if self._drawn_revisions.get(index) != history.revision:
                self._drawn_revisions[index] = history.revision
                for chart in self._charts.values():
                    chart.draw(index, history, self._window)

    def _arrange_charts(self, runs: list[Run]) -> None:
        wanted = quantities(self._histories)
        shown = wanted[:_MOST_CHARTS]
        hint = "by step; drag to zoom, double-click to see all" if wanted else "nothing has been logged yet"
        left_out = f"; the first {len(shown)} of {len(wanted)}" * (len(shown) < len(wanted))
        self._curves_heading.text = f"<h2>Curves<small>{hint}{left_out}</small></h2>"
        if shown != list(self._charts):
            self._charts = {q: self._charts.get(q) or self._new_chart(q, runs) for q in shown}
            columns = min((4, 3), key=lambda count: -len(shown) % count)  # whichever leaves fewer gaps
            self._grid.children = [(chart.panel, *divmod(i, columns)) for i, chart in enumerate(self._charts.values())]
            self._drawn_revisions.clear()

    def _new_chart(self, quantity: Quantity, runs: list[Run]) -> Chart:
        chart = Chart(quantity, runs, self._steps)
        chart.plot.on_event(RangesUpdate, self._zoom)
        chart.plot.on_event(Reset, self._zoom)
        chart.plot.js_on_event(DoubleTap, CustomJS(args={"plot": chart.plot}, code="plot.reset.emit()"))
        return chart

    def _zoom(self, event: Any) -> None:
        """A closer look gets finer points."""
        self._window = None if isinstance(event, Reset) else (event.x0, event.x1)
        self._drawn_revisions.clear()
        self.refresh()


def show(histories: Sequence[History], document: Document) -> None:
    page = _Page(histories)
    page.refresh()
    document.title, document.template = "fastops", style.TEMPLATE  # type: ignore[assignment]
    document.add_root(page.layout)
    document.add_periodic_callback(page.refresh, _REFRESH_MILLISECONDS)
