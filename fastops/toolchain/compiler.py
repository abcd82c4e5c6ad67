"""Compiles the units of several libraries from one queue, and explains a failure."""

import re
import subprocess
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from fastops.toolchain import jobs
from fastops.toolchain.cache import Draft
from fastops.toolchain.commands import Commands, commands_for
from fastops.toolchain.errors import BuildError
from fastops.toolchain.progress import Progress
from fastops.toolchain.recipe import Recipe

# In order of precedence: a dying compiler leaves further errors behind it.
_CAUSES = (
    r"^.*(?:Killed|died due to signal|terminated program|No space left on device).*$",
    r"^.*(?:fatal error|fatal +:|error(?: #[\w-]+)? *:|cannot find -l).*$",
    r"^\w*Error: .*$",
)


class _Library:
    """One library's share of the queue. Whichever thread compiles its last unit links and publishes it."""

    def __init__(self, family: str, draft: Draft, commands: Commands) -> None:
        self.family, self.draft, self.commands = family, draft, commands
        self.failure: BuildError | None = None
        self._remaining = len(commands.units)
        self._lock = threading.Lock()

    def compile(self, unit: Path) -> None:
        self._run(unit.name, self.commands.units[unit])
        with self._lock:
            self._remaining -= 1
            is_last = self._remaining == 0
        if is_last and self._run("the link", self.commands.link):
            self.draft.publish(self.commands.library)

    def _run(self, title: str, command: str) -> bool:
        if self.failure:
            return False
        start = time.monotonic()
        result = subprocess.run(
            command,
            shell=True,
            cwd=self.draft.scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        with self._lock, self.draft.log.open("a") as log:
            log.write(f"# {time.monotonic() - start:.1f} s for {title}\n{command}\n{result.stdout}")
            if result.returncode and not self.failure:
                self.failure = _failure(self.family, self.draft, result.stdout, result.returncode)
        return result.returncode == 0


def compile_libraries(drafts: Mapping[Recipe, Draft]) -> dict[Recipe, BuildError]:
    """Publishes each library that builds, and returns why the others did not."""
    workers, progress = jobs.limit(), Progress(drafts)
    try:
        commands = commands_for({recipe: draft.scratch for recipe, draft in drafts.items()})
    except subprocess.CalledProcessError as error:
        output = error.stdout + error.stderr
        for draft in drafts.values():
            draft.log.write_text(output)
        return {recipe: _failure(recipe.family, draft, output, error.returncode) for recipe, draft in drafts.items()}

    libraries = {recipe: _Library(recipe.family, draft, commands[recipe]) for recipe, draft in drafts.items()}
    queue = [(library, unit) for library in libraries.values() for unit in library.commands.units]
    queue.sort(key=lambda job: jobs.rank(job[1]))
    pool = ThreadPoolExecutor(workers)
    try:
        for finished in as_completed([pool.submit(library.compile, unit) for library, unit in queue]):
            finished.result()
            progress.compiled_one_of(len(queue))
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, no further compiler starts.
    progress.finish([recipe for recipe, library in libraries.items() if not library.failure])
    return {recipe: library.failure for recipe, library in libraries.items() if library.failure}


def _failure(family: str, draft: Draft, output: str, status: int) -> BuildError:
    return BuildError(f"{explain(output, status)}\nThe {family} kernels were not built. Full log: {draft.log}")


def explain(log: str, status: int) -> str:
    """The line of a failed build's log that most likely names the cause."""
    if status < 0:
        return f"the build was killed by signal {-status}. If memory ran out, set MAX_JOBS=1."
    for pattern in _CAUSES:
        if match := re.search(pattern, log, re.MULTILINE):
            killed = re.search("Killed|signal", match[0])
            return match[0].strip() + (". If memory ran out, set MAX_JOBS=1." if killed else "")
    return f"the build ended with status {status}"
