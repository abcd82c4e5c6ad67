import codecs
import math
import time
from pathlib import Path

import numpy as np
import pytest

from fastops.monitor import RunLog
from fastops.monitor import history as history_module
from fastops.monitor.history import History
from fastops.monitor.series import Series

# Every release must read this file. Never write it again: add one for a new version.
LOG = (Path(__file__).parent / "version1" / "log.jsonl").read_bytes()


def history_of(folder, content):
    (folder / "log.jsonl").write_bytes(content)
    history = History(folder)
    history.poll()
    return history


@pytest.mark.parametrize(
    "content", [LOG, codecs.BOM_UTF8 + LOG.replace(b"\n", b"\r\n\r\n"), LOG.strip()], ids=["as is", "edited", "no end"]
)
def test_reads_version_1(tmp_path, content):
    history = history_of(tmp_path, content)
    assert (history.name, history.unit, history.gpu, history.step) == ("größe 1", "rows", None, 12)
    assert list(history.values["loss"].values) == [1 / step for step in range(1, 13)]
    assert list(history.values["overflow"].values) == [np.inf] and history.gauges["peak_memory"].values[-1] > 1e6
    assert [row.flops for row in history.profile.rows if row.name == "project"] == [2 * 8**3]
    assert history.outcome == "ended" and not history.unreadable_lines and not history.problem


def test_a_log_may_arrive_in_pieces_of_any_size(tmp_path):
    history = history_of(tmp_path, b"")
    for end in range(7, len(LOG) + 7, 7):
        (tmp_path / "log.jsonl").write_bytes(LOG[:end])
        history.poll()
        assert not history.unreadable_lines and not history.problem
    assert list(history.values["loss"].steps) == list(range(1, 13)) and history.outcome == "ended"


def test_a_replaced_or_deleted_log_is_forgotten(tmp_path):
    history = history_of(tmp_path, LOG)
    (tmp_path / "log.jsonl").write_bytes(LOG.replace(b'"rows","', b'"longer rows","').replace(b'"loss"', b'"other"'))
    history.poll()
    assert "loss" not in history.values and len(history.values["other"].steps) == 12
    (tmp_path / "log.jsonl").unlink()
    history.poll()
    assert not history.values


@pytest.mark.parametrize(
    "line",
    [
        b"\0\0\xff",
        b"[1]",
        b'{"kind":"values","time":1,"step":13,"values":{"loss":1,"other":"many"}}',
        b'{"kind":"values","time":1,"step":1' + 400 * b"0" + b',"values":{"loss":1}}',
        b'{"kind":"profile","time":1,"step":1,"milliseconds":0,"rows":[]}',
        b'{"kind":"profile","time":1,"step":1,"milliseconds":1,"rows":[{"name":"op"}]}',
        b"[" * 100_000,
    ],
    ids=range(7),
)
def test_a_damaged_line_is_counted_and_skipped(tmp_path, line):
    history = history_of(tmp_path, LOG + line + b'\n{"kind":"a later addition","time":1}\n')
    assert (history.unreadable_lines, len(history.values["loss"].steps), history.profile.step) == (1, 12, 11)


@pytest.mark.parametrize(
    ("content", "problem"),
    [(LOG.replace(b'"version":1', b'"version":2'), "version 2"), (b'{"loss": 1}\n', "not a fastops run log")],
    ids=["newer", "foreign"],
)
def test_another_format_is_refused(tmp_path, content, problem):
    history = history_of(tmp_path, content)
    history.poll()
    assert problem in history.problem and not history.values


def test_a_poll_reads_only_what_is_new(tmp_path, monkeypatch):
    history, parsed, decode = history_of(tmp_path, LOG), [], history_module._decode_points
    monkeypatch.setattr(history_module, "_decode_points", lambda line: parsed.append(line) or decode(line))
    (tmp_path / "log.jsonl").write_bytes(LOG + b'{"kind":"values","time":1,"step":13,"values":{"loss":1}}\n')
    history.poll()
    assert len(parsed) == 1 and history.step == 13


def test_a_million_steps_thin_quickly_and_keep_their_spike():
    series = Series()
    series.steps.frombytes(np.arange(1e6).tobytes())
    series.values.frombytes(np.ones(10**6).tobytes())
    series.values[654_321] = 50
    start = time.process_time()
    points = series.thinned(500)
    assert time.process_time() - start < 0.25
    assert len(points.step) == 500 and points.high.max() == 50 and points.mean.max() < 1.1
    assert list(series.thinned(500, (654_320, 654_322)).mean) == [1, 1, 50, 1, 1]


def test_thinning_marks_what_is_not_finite_and_averages_the_rest():
    series, values = Series(), np.ones(100_000)
    values[[777, 20_001]], values[50_000:] = (math.nan, -math.inf), math.nan
    series.extend(np.arange(100_000.0), values)
    curve = series.thinned(500)
    assert set(curve.mean) == {1} and list(curve.not_finite[:3]) == [777, 20_001, 50_000]
    assert len(curve.not_finite) <= 500 and curve.not_finite[-1] > 99_000


def test_a_long_log_is_read_whole_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(history_module, "_BATCH_BYTES", 1000)
    logged = [(step, {f"q{k}": step / k for k in (1, 3, 7) if step % k == 0}) for step in range(500)]
    logged[250][1]["not Unicode \udcff"] = 1.0
    with RunLog(tmp_path, device="cpu") as log:
        for step, values in logged:
            log.record(step, **values)
    (history := History(tmp_path)).poll()
    read = {name: list(zip(series.steps, series.values, strict=True)) for name, series in history.values.items()}
    names = {name for _, values in logged for name in values}
    assert read == {name: [(step, values[name]) for step, values in logged if name in values] for name in names}


def test_a_value_for_an_earlier_step_takes_its_place(tmp_path):
    history = History(tmp_path)
    with RunLog(tmp_path, device="cpu") as log:
        for step in (1, 2, 4):
            log.step(step, loss=step)
        log.record(3, loss=3, accuracy=0.3)
    history.poll()
    with RunLog(tmp_path, device="cpu") as log:  # as a program that evaluates old checkpoints would
        log.record(1, accuracy=0.1)
        log.record(3, accuracy=0.4)
    history.poll()
    assert history.step == 4 and list(history.values["loss"].values) == [1, 2, 3, 4]
    assert list(history.values["accuracy"].values) == [0.1, 0.4] and list(history.gauges["peak_memory"].steps)[-1] == 4
    with RunLog(tmp_path, device="cpu") as log:
        log.record(1, accuracy=0.2)
        log.step(2, loss=20)
    history.poll()
    assert history.step == 2 and list(history.values["loss"].values) == [1, 20]
    assert list(history.values["accuracy"].values) == [0.2]
