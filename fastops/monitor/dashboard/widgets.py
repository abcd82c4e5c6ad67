"""The page's blocks of text, and the legend in which runs are hidden."""

from collections.abc import Callable, Sequence
from pathlib import Path

from bokeh.models import InlineStyleSheet
from bokeh.models.widgets.buttons import Button
from bokeh.models.widgets.groups import CheckboxGroup
from bokeh.models.widgets.markups import Div

from fastops.monitor.dashboard import markup, style
from fastops.monitor.dashboard.runs import Run


def text_block(html: str = "") -> Div:
    """Bokeh would otherwise typeset what lies between dollar signs."""
    return Div(text=html, disable_math=True, stylesheets=[style.SHEET], sizing_mode="stretch_width", margin=0)


def button(label: str, action: Callable[[], None]) -> Button:
    widget = Button(label=label, margin=0, stylesheets=[style.CONTROLS])
    widget.on_event("button_click", action)
    return widget


class Legend:
    """A check box for each run, in its colour. A new run is shown."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._runs: Sequence[Run] = []
        self._hidden: set[Path] = set()
        self._colors = InlineStyleSheet(css="")
        self.boxes = CheckboxGroup(inline=True, margin=0, stylesheets=[style.LEGEND, self._colors])
        self.boxes.on_change("active", self._toggle)
        self.buttons = [
            button("show all", lambda: self._show_all(True)),
            button("hide all", lambda: self._show_all(False)),
        ]

    def shown(self, runs: Sequence[Run]) -> list[Run]:
        """Lists `runs`, and returns those that are not hidden."""
        active = [index for index, run in enumerate(runs) if run.history.folder not in self._hidden]
        if runs != self._runs:
            self._runs = runs
            rules = (f"label:nth-child({i}) input {{ accent-color: {run.color}; }}" for i, run in enumerate(runs, 1))
            self._colors.css = "\n".join(rules)
            self.boxes.update(labels=[markup.valid(run.label) for run in runs], active=active)
        return [runs[index] for index in active]

    def _show_all(self, is_shown: bool) -> None:
        self.boxes.active = list(range(len(self._runs))) if is_shown else []

    def _toggle(self, attribute: str, old: list[int], active: list[int]) -> None:
        hidden = {run.history.folder for index, run in enumerate(self._runs) if index not in active}
        if hidden != self._hidden:
            self._hidden = hidden
            self._on_change()
