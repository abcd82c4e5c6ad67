"""Tells the user, on stderr, how far a build has come."""

import sys
import time
from collections.abc import Collection

from fastops.toolchain.recipe import Recipe

_QUIET_SECONDS = 10


class Progress:
    """Whole lines, and few, since they often end in a log."""

    def __init__(self, recipes: Collection[Recipe]) -> None:
        self._start = time.monotonic()
        self._units = 0
        families = ", ".join(dict.fromkeys(recipe.family for recipe in recipes))
        targets = ", ".join(dict.fromkeys("sm_" + target for recipe in recipes for target in recipe.targets))
        self._say(f"building the {families} kernels for {targets} (once) ...")

    def compiled_one_of(self, total: int) -> None:
        self._units += 1
        if time.monotonic() - self._last_line >= _QUIET_SECONDS:
            self._say(f"compiled {self._units} of {total} files")

    def finish(self, built: Collection[Recipe]) -> None:
        if built:
            families = ", ".join(dict.fromkeys(recipe.family for recipe in built))
            self._say(f"built {families} in {time.monotonic() - self._start:.0f} s")

    def _say(self, news: str) -> None:
        self._last_line = time.monotonic()
        print(f"fastops: {news}", file=sys.stderr, flush=True)
