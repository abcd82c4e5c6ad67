"""How a run ended, as its `end` record says it."""

import signal
import sys
import traceback

from fastops.monitor.log_file import Record

_SIGNAL_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_ERROR_CHARACTERS = 500


class HandledError:
    """Tells the exception that a `finally` or an `except` is handling from one that it was handling before the run."""

    def __init__(self) -> None:
        self._earlier = self._identity()

    def new(self) -> BaseException | None:
        return None if self._identity() == self._earlier else sys.exc_info()[1]

    @staticmethod
    def _identity() -> tuple[int, str]:
        """The exception itself would keep its frames alive, and their tensors."""
        return id(error := sys.exc_info()[1]), repr(error)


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
