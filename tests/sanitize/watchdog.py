"""Runs a command that may stall, as initcheck does now and then in the middle of a burst of reports."""

import os
import signal
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

STEP = ">>> "


def _kill_tree(pid):
    """The tool's descendants hold the GPU. They stay in our process group, so that Ctrl-C reaches them."""
    children = [
        int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
    ]
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    for child in children:
        _kill_tree(child)


def _status_unless_silent(command, log, environment, patience):
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        size = -1
        while size < (size := log.stat().st_size):
            with suppress(subprocess.TimeoutExpired):
                return process.wait(patience)
        _kill_tree(process.pid)
    return None


def run_logged(command, log, environment, patience=90.0, attempts=3):
    """The command's status. It prints STEP before each step, and takes as a last argument the number to skip.

    If its log stands still for `patience` seconds, it starts again at that step. The status is None if one step used
    up its attempts.
    """
    done, stalls = [""], Counter()
    while stalls[len(done)] < attempts:
        log.write_text(STEP.join(done))
        if (status := _status_unless_silent([*command, str(len(done) - 1)], log, environment, patience)) is not None:
            return status
        print(f"{log} stands still", flush=True)
        steps = log.read_text(errors="replace").split(STEP)
        done = steps[: max(len(steps) - 1, len(done))]
        stalls[len(done)] += 1
    return None
