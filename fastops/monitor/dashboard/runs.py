"""The runs in the folders that are watched. They may come and go at any time."""

import colorsys
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bokeh.colors import RGB

from fastops.monitor.dashboard import style
from fastops.monitor.history import History
from fastops.monitor.log_file import FILE_NAME, RunError

_GOLDEN_SECTION = (3 - 5**0.5) / 2


class Run(NamedTuple):
    history: History
    label: str
    color: str


def _colors() -> Iterator[str]:
    """After the palette, each hue falls in the widest gap between the earlier ones."""
    yield from style.RUN_COLORS
    for index, lightness in enumerate(itertools.cycle((0.3, 0.45, 0.6))):
        channels = colorsys.hls_to_rgb(index * _GOLDEN_SECTION % 1, lightness, 0.6)
        yield RGB(*(round(255 * channel) for channel in channels)).to_hex()


class Runs:
    """All browsers share it, so a log is read once, and a run keeps its colour."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.folders = [path.parent if path.name == FILE_NAME else path for path in paths]
        for folder in self.folders:
            if os.path.exists(folder) and not os.path.isdir(folder):
                raise RunError(f"{folder}: not a folder")
        self._known: dict[str, tuple[History, str]] = {}
        self._colors = _colors()

    def poll(self) -> list[Run]:
        found = {os.path.realpath(run): run for folder in self.folders for run in self._runs_in(folder)}
        self._known = {key: self._known.get(key) or (History(run), next(self._colors)) for key, run in found.items()}
        for history, _ in self._known.values():
            history.poll()
        uses = Counter(history.name for history, _ in self._known.values())
        return [
            Run(history, history.name if uses[history.name] == 1 else f"{history.name} ({history.folder})", color)
            for history, color in self._known.values()
        ]

    @staticmethod
    def _runs_in(folder: Path) -> list[Path]:
        try:
            below = sorted(folder.iterdir())
        except OSError:  # It may be made later.
            below = []
        return [run for run in (folder, *below) if os.path.exists(run / FILE_NAME)]
