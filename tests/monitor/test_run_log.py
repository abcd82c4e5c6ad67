import errno
import json
import math
import os
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastops import functional as F
from fastops.monitor import RunError, RunLog, run_log
from fastops.monitor.gauges import Gauges
from fastops.monitor.history import History


def records(folder, kind):
    lines = (folder / "log.jsonl").read_text().splitlines()
    return [record for line in lines if (record := json.loads(line, parse_constant=pytest.fail))["kind"] == kind]


def test_logs_values_as_they_were_at_their_step(device, tmp_path):
    loss = torch.zeros((), device=device, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD([loss], lr=0.5)
    with RunLog(tmp_path / "new" / "run", optimizer=optimizer, unit="tokens", device=device) as log:
        for step, value in enumerate([1, 2, math.nan, -math.inf]):
            time.sleep(0.02)
            log.step(step, loss=loss.fill_(value), items=100)
        log.record(np.int64(3), accuracy=np.float32(0.25))
    (start,) = records(tmp_path / "new" / "run", "start")
    assert (start["name"], start["unit"], start["gpu"] is None) == ("run", "tokens", device == "cpu")
    *steps, last = (record["values"] for record in records(tmp_path / "new" / "run", "values"))
    assert [values["loss"] for values in steps] == [1, 2, "NaN", "-Infinity"] and last == {"accuracy": 0.25}
    assert steps[0] == {"learning_rate": 0.5, "loss": 1} and steps[2]["step_seconds"] > 0.015
    assert steps[2]["throughput"] == pytest.approx(100 / steps[2]["step_seconds"], rel=1e-3)


def test_profiles_now_and_then_and_does_not_time_those_steps(device, tmp_path):
    x = torch.randn(8, 8, device=device)
    with RunLog(tmp_path, profile_every=5, device=device) as log:
        for step in range(1, 21):
            log.step(step, loss=F.sum(F.relu(x)))
    profiles = records(tmp_path, "profile")
    assert [profile["step"] for profile in profiles] == [11, 16]
    assert [row["calls"] for row in profiles[1]["rows"] if row["name"] == "activation"] == [1]
    untimed = [record["step"] for record in records(tmp_path, "values") if "step_seconds" not in record["values"]]
    assert untimed == [1, 11, 12, 16, 17] and not run_log.is_profiling()


def test_a_step_does_not_wait_for_the_gpu(gpu, tmp_path):
    losses = torch.arange(20.0, device="cuda")
    with RunLog(tmp_path) as log:
        for _ in range(2):  # The first round allocates pinned memory.
            torch.cuda.synchronize()
            log.record(0, loss=0.0)
            torch.cuda._sleep(400_000_000)
            for step in range(20):
                log.step(step, loss=losses[step])
            is_still_busy = not torch.cuda.current_stream().query()
    assert is_still_busy
    assert [record["values"]["loss"] for record in records(tmp_path, "values")[-20:]] == list(range(20))


def test_reads_the_real_card(gpu):
    pytest.importorskip("pynvml")
    gauges = Gauges(torch.device("cuda", 0))
    assert gauges.problem is None and 0 < (values := gauges.read())["memory_used"] < values["memory_total"]


def test_gauges_leave_out_what_the_card_lacks(monkeypatch):
    pynvml = pytest.importorskip("pynvml")

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-1234": "card"}.__getitem__,
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=97),
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=3, total=8),
        "nvmlDeviceGetPowerUsage": lambda card: 650_500,
        "nvmlDeviceGetEnforcedPowerLimit": unsupported,
        "nvmlDeviceGetTemperature": lambda card, sensor: 61,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="1234"))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 2)
    card = torch.device("cuda", 0)
    expected = {"utilization": 97, "memory_used": 3, "memory_total": 8, "power": 650.5, "temperature": 61}
    assert Gauges(card).read() == {"peak_memory": 2, **expected}
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    assert "Not Supported" in Gauges(card).problem and Gauges(card).read() == {"peak_memory": 2}
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "pip install nvidia-ml-py" in Gauges(card).problem


def test_a_full_disk_delays_the_log_and_loses_nothing(tmp_path, monkeypatch):
    room, write = [200], os.write

    def write_until_full(file, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room[0] -= (written := write(file, data[: room[0]]))
        return written

    monkeypatch.setattr(run_log, "_WRITE_SECONDS", 0.01)
    monkeypatch.setattr(os, "write", write_until_full)
    with pytest.warns(UserWarning, match="No space left") as caught, RunLog(tmp_path, device="cpu") as log:
        step = 0
        while not caught and step < 20_000:
            log.step(step := step + 1, loss=1.0)
            time.sleep(0.001)
        room[0] = 10**9
    assert [record["step"] for record in records(tmp_path, "values")] == list(range(1, step + 1))


def test_goes_on_after_a_killed_run_s_half_line(tmp_path):
    with RunLog(tmp_path, device="cpu") as log:
        for step in range(1, 6):
            log.step(step, loss=step)
        log.record(5, accuracy=1)
    with (tmp_path / "log.jsonl").open("a") as file:
        file.write('{"kind":"val')
    with RunLog(tmp_path, device="cpu") as log:
        log.step(3, loss=30)
    history = History(tmp_path)
    history.poll()
    assert list(history.values["loss"].values) == [1, 2, 30] and not history.values["accuracy"].steps
    assert history.unreadable_lines == 1


def test_bad_input_is_named_and_leaves_the_log_working(tmp_path):
    with RunLog(tmp_path, device="cpu") as log:
        with pytest.raises(RunError, match="another run is writing"):
            RunLog(tmp_path, device="cpu")
        for value, message in ((torch.ones(2), r"loss is a tensor of shape \[2\]"), ("1.5", "loss is '1.5'")):
            with pytest.raises(TypeError, match=message):
                log.step(1, loss=value)
        with pytest.raises(TypeError, match=r"step is 1\.5"):
            log.step(1.5, loss=1)
        log.step(1, loss=1)
    assert len(records(tmp_path, "values")) == len(records(tmp_path, "start")) == 1
    with pytest.raises(RuntimeError, match="closed"):
        log.step(2, loss=1)
    with pytest.raises(RunError, match="it is not a folder"):
        RunLog(tmp_path / "log.jsonl", device="cpu")
    with pytest.raises(ValueError, match="profile_every is 0"):
        RunLog(tmp_path, profile_every=0)
