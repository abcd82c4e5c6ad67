"""The page's text: a card for each run, and its table of ops. Whatever came from a log passes through `escape`."""

import time
from html import escape as _escape
from typing import NamedTuple

import numpy as np

from fastops.monitor.breakdown import Row, idle_label, idle_milliseconds
from fastops.monitor.history import History, Series

GIB = 2**30
_SILENT_SECONDS = 30
_ROWS_SHOWN = 14


class Run(NamedTuple):
    history: History
    label: str
    color: str


def escape(text: str) -> str:
    """A name that was not valid Unicode could not be sent to the browser."""
    return _escape(text.encode(errors="replace").decode())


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


def _state(history: History) -> str:
    if not history.has_started:
        return "unreadable" if history.problem else "waiting for a log"
    if history.has_ended:
        return "ended"
    if history.step is None:
        return "no step yet"
    return "live" if time.time() - history.written_at < _SILENT_SECONDS else "silent"


def _figure(label: str, text: str, below: str = "") -> str:
    return f'<div><div class="label">{escape(label)}</div><div class="figure">{text}</div>{below}</div>'


def _progress(history: History) -> str:
    figures = [] if history.step is None else [_figure("step", f"{history.step:,}")]
    if (loss := _latest(history.values, "loss")) is not None:
        figures.append(_figure("loss", f"{loss:.4g}"))
    for name, label, scale in (("throughput", f"{history.unit}/s", 1), ("step_seconds", "ms/step", 1e3)):
        if _latest(history.values, name) is not None:
            figures.append(_figure(label, _compact(scale * float(np.median(history.values[name].values[-25:])))))
    return f'<div class="figures">{"".join(figures)}</div>'


def _gauges(run: Run) -> str:
    history, meters = run.history, []
    if not history.gpu:
        return '<p class="note">No GPU: this run is on the CPU.</p>' * history.has_started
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


def _warnings(history: History) -> str:
    warnings = [history.problem] if history.problem else []
    if history.unreadable_lines and not history.problem:
        warnings.append(f"Unreadable lines skipped: {history.unreadable_lines:,}")
    for name, series in history.values.items():
        if not (is_finite := np.isfinite(series.values)).all():
            warnings.append(f"{name} is not finite at step {series.steps[int(is_finite.argmin())]:,.0f}")
    return "".join(f'<p class="warning">{escape(warning)}</p>' for warning in warnings[:5])


def card(run: Run) -> str:
    history, state = run.history, _state(run.history)
    return (
        f'<div class="card"><div class="head">{_name(run)}<span class="state {state.split()[0]}">{state}</span>'
        f'<span class="aside">{escape(history.gpu or "")}</span></div>'
        f"{_progress(history)}{_gauges(run)}{_warnings(history)}</div>"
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
        return f'<div class="card"><div class="head">{_name(run)}</div><p class="note">No profile yet.</p></div>'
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
