import errno
import importlib.util
import math
import os
import sys
import threading

import pytest
import torch

from fastops import checkpoint
from fastops.monitor import RunError, RunLog, TrainingRun
from fastops.monitor.history import History
from tests.missing import skip_except_in_ci


@pytest.fixture(autouse=True)
def needs_tensorboard():
    if not importlib.util.find_spec("tensorboard"):
        skip_except_in_ci("tensorboard is not installed")


def scalars(folder):
    """As TensorBoard's own reader sees them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_events_hold_what_the_log_does(tmp_path):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    with RunLog(tmp_path, optimizer=optimizer, device="cpu", tensorboard=True) as log:
        for step, loss in enumerate([4, 2, math.inf], 1):
            log.step(step, loss=torch.tensor(loss), items=8)
        log.record(2, **{"größe \udcff": 0.25})
    found = scalars(tmp_path)
    assert found["loss"] == [(1, 4), (2, 2), (3, math.inf)] and found["größe ?"] == [(2, 0.25)]
    assert found["learning_rate"][0] == (1, 0.5) and [step for step, _ in found["throughput"]] == [2, 3]
    assert found["gauges/peak_memory"][-1][0] == 3


def test_a_resumed_run_replaces_the_steps_that_it_takes_again(tmp_path):
    with RunLog(tmp_path, device="cpu", tensorboard=True) as log:
        for step in range(1, 6):
            log.step(step, loss=step)
    with RunLog(tmp_path, device="cpu", tensorboard=True) as log:
        log.record(1, accuracy=1)
        log.step(3, loss=30)
    assert scalars(tmp_path)["loss"] == [(1, 1), (2, 2), (3, 30)] and scalars(tmp_path)["accuracy"] == [(1, 1)]


def test_a_training_run_writes_events_only_on_request(tmp_path):
    part = torch.nn.Linear(1, 1)
    for name, option in (("yes", True), ("no", False), ("part", part)):
        with TrainingRun(tmp_path / name, tensorboard=option) as run:
            run.finish_step(loss=2)
    assert [path.parent.name for path in tmp_path.glob("*/events.*")] == ["yes"]
    assert scalars(tmp_path / "yes")["loss"] == [(1, 2)]
    checkpoint.load(tmp_path / "part" / "checkpoint.npz", tensorboard=(loaded := torch.nn.Linear(1, 1)))
    assert torch.equal(loaded.weight, part.weight)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_stops_the_events_and_not_the_log(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", no_room)
    threads = set(threading.enumerate())
    with (
        pytest.warns(UserWarning, match="no more TensorBoard"),
        RunLog(tmp_path, device="cpu", tensorboard=True) as log,
    ):
        for step in range(100):
            log.step(step, loss=1)
    for dying in set(threading.enumerate()) - threads:  # Its exception must not be blamed on the next test.
        dying.join()
    (history := History(tmp_path)).poll()
    assert len(history.values["loss"].steps) == 100 and history.outcome == "finished"


def test_what_is_wrong_is_said_before_anything_is_written(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="tensorboard is 'events'"):
        RunLog(tmp_path, device="cpu", tensorboard="events")
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(RunError, match="pip install tensorboard"):
        RunLog(tmp_path, device="cpu", tensorboard=True)
    assert not list(tmp_path.iterdir())
