"""How a run ended, as its `end` record says it."""

import signal
import sys
import traceback

from fastops.monitor.log_file import Record

_SIGNAL_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_ERROR_CHARACTERS = 500


def current_errors() -> list[BaseException]:
    """The exception that a `finally` or an `except` is handling, and the one that has ended the program."""
    return [error for error in (sys.exc_info()[1], getattr(sys, "last_value", None)) if error is not None]


def outcome(error: BaseException | None) -> Record:
    match error:
        case None | GeneratorExit() | SystemExit(code=None | 0):
            return {"outcome": "finished"}
        case KeyboardInterrupt():
            return {"outcome": "interrupted"}
        case SystemExit(code=status) if status in _SIGNAL_STATUSES:
            return {"outcome": "interrupted"}
    text = "".join(traceback.format_exception_only(error)).strip()
    return {"outcome": "failed", "error": text[:_ERROR_CHARACTERS]}
