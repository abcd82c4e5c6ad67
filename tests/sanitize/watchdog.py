"""Runs a command that may stall, as initcheck does now and then in the middle of a burst of reports."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path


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
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        size = -1
        while size < (size := log.stat().st_size):
            with suppress(subprocess.TimeoutExpired):
                return process.wait(patience)
        _kill_tree(process.pid)
    return None


def run_logged(command, log, environment, patience=90.0, attempts=3):
    """The command's status, or None if in every attempt its log stood still for `patience` seconds."""
    for _ in range(attempts):
        if (status := _status_unless_silent(command, log, environment, patience)) is not None:
            return status
        print(f"{log} stands still", flush=True)
    return None
