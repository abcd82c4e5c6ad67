import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fastops.monitor import RunLog, TrainingRun, run_log
from fastops.monitor.history import History
from fastops.monitor.state import state_of
from tests.monitor.logs import append, gauges, start, values


def state(folder, later=0):
    (history := History(folder)).poll()
    return state_of(history, time.time() + later)


def in_a_block(folder, leave):
    with RunLog(folder, device="cpu"):
        leave()


def closed_by_hand(folder, leave):
    log = RunLog(folder, device="cpu")
    try:
        leave()
    finally:
        log.close()


def in_a_training_run(folder, leave):
    with TrainingRun(folder):
        leave()


@pytest.mark.parametrize("run", [in_a_block, closed_by_hand, in_a_training_run])
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (None, ("finished", "")),
        (SystemExit(0), ("finished", "")),
        (KeyboardInterrupt(), ("interrupted", "")),
        (SystemExit(143), ("interrupted", "")),
        (SystemExit("no data"), ("failed", "SystemExit: no data")),
        (MemoryError("too big"), ("failed", "MemoryError: too big")),
    ],
)
def test_the_log_says_how_the_run_ended(tmp_path, run, error, expected):
    def leave():
        if error:
            raise error

    with pytest.raises(type(error)) if error else contextlib.nullcontext():
        run(tmp_path, leave)
    assert state(tmp_path, later=3600) == expected


def test_sigterm_interrupts_a_training_run(tmp_path):
    with pytest.raises(SystemExit), TrainingRun(tmp_path) as run:
        signal.raise_signal(signal.SIGTERM)
        run.finish_step(loss=1)
    assert state(tmp_path).name == "interrupted"


def test_a_retry_is_not_blamed_for_the_error_before_it(tmp_path):
    try:
        in_a_block(tmp_path, lambda: 1 / 0)
    except ZeroDivisionError:
        assert state(tmp_path).name == "failed"
        with RunLog(tmp_path, device="cpu"):
            assert state(tmp_path).name == "running"
    assert state(tmp_path).name == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_line", "name", "reason"),
    [
        ("pass", "finished", ""),
        ("1 / 0", "failed", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "failed", "Killed"),
    ],
)
def test_a_program_that_never_closes_its_log(tmp_path, last_line, name, reason):
    program = f"import os, sys, fastops; fastops.monitor.RunLog(sys.argv[1], device='cpu').step(1); {last_line}"
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2], capture_output=True)
    assert (found := state(tmp_path, later=31)).name == name and reason in found.reason


@pytest.mark.parametrize(
    ("steps", "step_seconds", "idle", "expected"),
    [
        (50, 0.1, 25, "running"),
        (50, 0.1, 35, "stalled"),
        (50, 60, 200, "running"),
        (50, 60, 400, "stalled"),
        (0, 0, 500, "running"),
        (0, 0, 700, "stalled"),
    ],
)
def test_a_stall_is_judged_by_the_run_s_own_pace(tmp_path, steps, step_seconds, idle, expected):
    logged = [values(step, ago=idle + (steps - step) * step_seconds, loss=1) for step in range(1, steps + 1)]
    append(tmp_path, start("run", ago=idle + steps * step_seconds), *logged, gauges(steps))
    assert state(tmp_path).name == expected


def test_a_growing_log_is_alive_whatever_its_clock_says(tmp_path):
    append(tmp_path, start("run", ago=1001), values(1, ago=1000))
    (history := History(tmp_path)).poll()
    assert state_of(history, time.time()).name == "failed"
    append(tmp_path, values(2, ago=999))
    history.poll()
    assert state_of(history, time.time()).name == "running"


def test_a_log_shows_signs_of_life_before_its_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(run_log, "_WRITE_SECONDS", 0.01)
    history, deadline = History(tmp_path), time.monotonic() + 60
    with RunLog(tmp_path, device="cpu"):
        while history.written_at <= history.started_at:
            assert time.monotonic() < deadline
            history.poll()
    assert not history.unreadable_lines
