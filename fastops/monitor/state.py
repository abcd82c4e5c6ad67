"""What a run is doing, judged from its log."""

from datetime import timedelta
from typing import NamedTuple

from fastops.monitor.history import History

_SILENT_SECONDS = 30  # An open log writes once a second, even while the loop hangs.
_STALLED_SECONDS, _STALLED_INTERVALS = 30, 5
_STARTING_SECONDS = 600  # The first steps build kernels and compile.


class State(NamedTuple):
    name: str
    reason: str = ""


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))


def _patience(history: History) -> float:
    """For how many seconds this run may log nothing, given its pace."""
    times = history.logged_at
    if len(times) < 2:
        return _STARTING_SECONDS
    return max(_STALLED_SECONDS, _STALLED_INTERVALS * (times[-1] - times[0]) / (len(times) - 1))


def state_of(history: History, now: float) -> State:
    if not history.has_started:
        return State("unreadable" if history.problem else "waiting")
    if history.outcome:
        return State(history.outcome, history.error)
    # A log that is seen to grow is alive, even if its machine's clock is behind.
    if (silence := now - max(history.written_at, history.grew_at)) > _SILENT_SECONDS:
        return State("failed", f"Killed or frozen: the log was not closed, and is silent for {_duration(silence)}")
    if (idle := history.written_at - max([history.started_at, *history.logged_at])) > _patience(history):
        return State("stalled", f"The process is alive, but has logged no step for {_duration(idle)}")
    return State("running")
