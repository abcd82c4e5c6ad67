"""The page's text: cards, readouts and tables of ops. Whatever came from a log passes through `escape`."""

import math
import os
import time
from collections.abc import Sequence
from html import escape as _escape
from pathlib import Path

import numpy as np

from fastops.monitor.breakdown import Row, idle_label, idle_milliseconds
from fastops.monitor.dashboard.quantities import GIB, Quantity
from fastops.monitor.dashboard.runs import Run
from fastops.monitor.history import History
from fastops.monitor.log_file import json_number
from fastops.monitor.series import Series
from fastops.monitor.state import state_of

_ROWS_SHOWN = 14


def valid(text: str) -> str:
    """A name that was not valid Unicode could not be sent to the browser."""
    return text.encode(errors="replace").decode()


def escape(text: str) -> str:
    return _escape(valid(text))


def _latest(series_by_name: dict[str, Series], name: str) -> float | None:
    series = series_by_name.get(name)
    return series.values[-1] if series and series.values else None


def _compact(value: float) -> str:
    size, suffix = next(
        ((size, suffix) for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= size), (1, "")
    )
    return f"{value / size:.4g}{suffix}"


def _bar(share: float, color: str) -> str:
    width = min(share, 1) if share > 0 else 0
    return f'<div class="bar"><div style="width:{width:.1%};background:{color}"></div></div>'


def _name(run: Run) -> str:
    return f'<span class="dot" style="background:{run.color}"></span><span class="name">{escape(run.label)}</span>'


def _exact(value: float) -> str:
    """The fewest digits that give the number back. Most come from float32, which needs fewer."""
    if not math.isfinite(value):
        return str(json_number(value))
    if value.is_integer() and abs(value) < 1e16:
        return f"{value:,.0f}"
    is_single = abs(value) < 1e38 and float(np.float32(value)) == value
    return str(np.float32(value) if is_single else value)


def waiting(folders: Sequence[Path]) -> str:
    places = (f"{folder}{', which does not exist yet' * (not os.path.exists(folder))}" for folder in folders)
    return f'<div class="card waiting">Waiting for a run in {escape("; or in ".join(places))}.</div>'


def chart_heading(quantity: Quantity) -> str:
    title = escape(quantity.title)
    return f'<h3 title="{title}">{title}<small>{escape(quantity.unit)}</small></h3>'


def readout(step: float, readings: dict[Run, tuple[float, float]], scale: float) -> str:
    """A run that logged nothing at `step` shows its nearest value, and says of which step that is."""
    rows = []
    for run, (own_step, value) in readings.items():
        shown = value if scale == 1 else float(f"{value * scale:.12g}")  # A change of unit adds noise.
        where = f"<small>at {own_step:,.0f}</small> " * (own_step != step)
        rows.append(f'<div class="head">{_name(run)}<span class="value">{where}{_exact(shown)}</span></div>')
    return f'<div class="readout"><div class="label">step {step:,.0f}</div>{"".join(rows)}</div>'


def _figure(label: str, text: str, below: str = "") -> str:
    return f'<div><div class="label">{escape(label)}</div><div class="figure">{text}</div>{below}</div>'


def _progress(history: History) -> str:
    figures = [] if history.step is None else [_figure("step", f"{history.step:,}")]
    if (loss := _latest(history.values, "loss")) is not None:
        figures.append(_figure("loss", f"{loss:.4g}" if math.isfinite(loss) else _exact(loss)))
    for name, label, scale in (("throughput", f"{history.unit}/s", 1), ("step_seconds", "ms/step", 1e3)):
        if _latest(history.values, name) is not None:
            figures.append(_figure(label, _compact(scale * float(np.median(history.values[name].values[-25:])))))
    return f'<div class="figures">{"".join(figures)}</div>'


def _gauges(run: Run) -> str:
    history, meters = run.history, []
    if not history.gpu:
        return ""
    for label, name, limit_name, scale, unit in (
        ("utilization", "utilization", None, 1, "%"),
        ("memory", "memory_used", "memory_total", GIB, " GiB"),
        ("power", "power", "power_limit", 1, " W"),
        ("temperature", "temperature", None, 1, " °C"),
    ):
        if (value := _latest(history.gauges, name)) is not None:
            limit = _latest(history.gauges, limit_name) if limit_name else 100
            of_limit = f" / {limit / scale:.0f}" if limit_name and limit else ""
            text = f"{value / scale:.0f}<small>{of_limit}{unit}</small>"
            meters.append(_figure(label, text, _bar(value / limit, run.color) if limit else ""))
    note = f'<p class="note">{escape(history.gauge_problem)}</p>' if history.gauge_problem else ""
    return f'<div class="figures gauges">{"".join(meters)}</div>' * bool(meters) + note


def _warnings(history: History, reason: str) -> str:
    warnings = [warning for warning in (reason, history.problem) if warning]
    if history.unreadable_lines and not history.problem:
        warnings.append(f"Unreadable lines skipped: {history.unreadable_lines:,}")
    for name, series in history.values.items():
        if not (is_finite := np.isfinite(series.values)).all():
            warnings.append(f"{name} is not finite at step {series.steps[int(is_finite.argmin())]:,.0f}")
    return "".join(f'<p class="warning">{escape(warning)}</p>' for warning in warnings[:5])


def card(run: Run) -> str:
    history, state = run.history, state_of(run.history, time.time())
    return (
        f'<div class="card"><div class="head">{_name(run)}<span class="state {state.name}">{state.name}</span>'
        f'<span class="aside">{escape(history.gpu or "CPU") * history.has_started}</span></div>'
        f"{_progress(history)}{_gauges(run)}{_warnings(history, state.reason)}</div>"
    )


def _op_line(row: Row, whole: float, longest: float, color: str) -> str:
    ceiling = row.percent_of_ceiling()
    return (
        f'<tr><td class="op" title="{escape(row.name)}">{escape(row.name)}</td><td>{row.calls or ""}</td>'
        f"<td>{row.milliseconds:.2f}</td><td>{row.milliseconds / whole:.1%}</td>"
        f'<td class="share">{_bar(row.milliseconds / longest, color)}</td><td>{row.rate()}</td><td>{ceiling}</td></tr>'
    )


def op_table(run: Run) -> str:
    if (profile := run.history.profile) is None:
        return ""
    whole, is_gpu = profile.milliseconds, bool(run.history.gpu)
    lines = [(row, run.color if row.is_ours else "var(--foreign)") for row in profile.rows[:_ROWS_SHOWN]]
    if rest := profile.rows[_ROWS_SHOWN:]:
        calls, milliseconds = sum(row.calls for row in rest), sum(row.milliseconds for row in rest)
        lines.append((Row(f"{len(rest)} more", False, calls, milliseconds), "var(--faint)"))
    idle = idle_milliseconds(profile.rows, whole)
    lines.append((Row(idle_label(is_gpu), False, 0, idle), "var(--faint)"))
    longest = max(row.milliseconds for row, _ in lines)
    foreign = sum(row.milliseconds for row in profile.rows if not row.is_ours)
    headings = ("op", "calls", "GPU ms" if is_gpu else "CPU ms", "share", "", "rate", "of ceiling" * is_gpu)
    return (
        f'<div class="card"><div class="head">{_name(run)}'
        f'<span class="aside">step {profile.step:,} took {whole:,.1f} ms under the profiler</span></div>'
        f"<table><tr>{''.join(f'<th>{heading}</th>' for heading in headings)}</tr>"
        f"{''.join(_op_line(row, whole, longest, color) for row, color in lines)}</table>"
        f'<p class="note"><span class="dot" style="background:var(--foreign)"></span>'
        f"Not fastops: {foreign / whole:.1%} of the step</p></div>"
    )
