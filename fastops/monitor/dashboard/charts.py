"""One chart for each quantity, with a curve for each run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from bokeh.models import Column, ColumnDataSource, HoverTool, NumeralTickFormatter, PrintfTickFormatter, Range
from bokeh.models.widgets.markups import Div
from bokeh.plotting import figure

from fastops.monitor.dashboard import style
from fastops.monitor.dashboard.markup import GIB, Run, escape
from fastops.monitor.history import History, Series

_MOST_POINTS = 500  # about one for each pixel
_FEW_POINTS = 30


class Quantity(NamedTuple):
    name: str
    title: str
    unit: str = ""
    scale: float = 1.0
    is_gauge: bool = False
    from_zero: bool = False

    def series(self, history: History) -> Series | None:
        series = (history.gauges if self.is_gauge else history.values).get(self.name)
        return series if series and series.steps else None


def _user_values(names: Sequence[str]) -> list[Quantity]:
    return [Quantity(name, name) for name in sorted(names, key=lambda name: (name != "loss", name))]


def quantities(histories: Sequence[History]) -> list[Quantity]:
    """Those that some run has, in the page's order."""
    units = " or ".join(dict.fromkeys(history.unit for history in histories if history.has_started))
    known = [
        Quantity("learning_rate", "learning rate", from_zero=True),
        Quantity("throughput", "throughput", f"{units}/s", from_zero=True),
        Quantity("step_seconds", "step time", "ms", 1e3, from_zero=True),
        Quantity("utilization", "GPU utilization", "%", is_gauge=True, from_zero=True),
        Quantity("peak_memory", "peak memory", "GiB", 1 / GIB, is_gauge=True, from_zero=True),
        Quantity("power", "GPU power", "W", is_gauge=True, from_zero=True),
        Quantity("temperature", "GPU temperature", "°C", is_gauge=True),
    ]
    names = {name for history in histories for name in history.values} - {q.name for q in known if not q.is_gauge}
    return [q for q in _user_values(list(names)) + known if any(q.series(history) for history in histories)]


def text_block(html: str = "") -> Div:
    """Bokeh would otherwise typeset what lies between dollar signs."""
    return Div(text=html, disable_math=True, stylesheets=[style.SHEET], sizing_mode="stretch_width", margin=0)


def _empty_plot(quantity: Quantity, steps: Range) -> Any:
    plot: Any = figure(x_range=steps, height=190, sizing_mode="stretch_width", tools="xbox_zoom,reset")  # type: ignore[call-arg]
    plot.update(outline_line_color=None, toolbar_location=None, min_border_left=52, min_border_right=16)
    plot.styles = {"clip-path": "inset(0 0 0 2px)"}  # At a fractional pixel ratio, Bokeh leaves specks on that edge.
    for axis in plot.axis:
        axis.update(axis_line_color=None, major_tick_line_color=None, minor_tick_line_color=None)
        axis.update(major_label_text_color=style.MUTED, major_label_text_font=style.FONT)
        axis.ticker.desired_num_ticks = 4
    plot.xgrid.visible, plot.ygrid.grid_line_color = False, style.RULE
    plot.xaxis.formatter, plot.xaxis.ticker.min_interval = NumeralTickFormatter(format="0.[000]a"), 1
    is_large = quantity.name == "throughput"
    plot.yaxis.formatter = NumeralTickFormatter(format="0.[00]a") if is_large else PrintfTickFormatter(format="%.4g")
    if quantity.from_zero:
        plot.y_range.start, plot.min_border_top = 0, 12
    return plot


class Chart:
    def __init__(self, quantity: Quantity, runs: Sequence[Run], steps: Range) -> None:
        self.quantity, self.plot = quantity, _empty_plot(quantity, steps)
        self._sources, self._dots, lines = [], [], []
        for run in runs:
            data = Series().thinned(_MOST_POINTS)
            source = ColumnDataSource(data=data, name=f"{quantity.name} of {run.history.folder}")  # type: ignore[arg-type]
            self._sources.append(source)
            self.plot.varea("step", "low", "high", source=source, color=run.color, alpha=0.18)
            lines.append(self.plot.line("step", "mean", source=source, color=run.color, line_width=1.6))
            self._dots.append(self.plot.scatter("step", "mean", source=source, color=run.color, size=4))
        tooltips = [("step", "@step{0,0}"), ("value", "@mean{%.5g}")]
        self.plot.add_tools(HoverTool(renderers=lines, tooltips=tooltips, formatters={"@mean": "printf"}, mode="vline"))
        heading = text_block(f"<h3>{escape(quantity.title)}<small>{escape(quantity.unit)}</small></h3>")
        self.panel = Column(children=[heading, self.plot], sizing_mode="stretch_width", styles={**style.PANEL})

    def draw(self, index: int, history: History, window: tuple[float, float] | None) -> None:
        points = (self.quantity.series(history) or Series()).thinned(_MOST_POINTS, window)
        scale = self.quantity.scale
        self._sources[index].data = {key: values * (1 if key == "step" else scale) for key, values in points.items()}
        self._dots[index].visible = len(points["step"]) <= _FEW_POINTS  # One point makes no line.
