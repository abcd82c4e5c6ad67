import gzip
import json
import time

import pytest
import torch

import fastops
from benchmarks.timing import time_on_gpu
from fastops import functional as F


def test_names_each_op_with_its_calls_and_work(device, tmp_path):
    x, weight = (torch.randn(64, 64, device=device, requires_grad=True) for _ in range(2))
    F.linear(x, weight).backward(x)
    with fastops.profile(device) as profile:
        y = F.linear(F.linear(x, weight), weight)
        time.sleep(0.05)
        y.cos().sum().backward()
    rows = {row.name: row for row in profile.rows}
    assert (rows["linear_forward"].calls, rows["linear_forward"].flops, rows["linear_forward"].bytes) == (
        2,
        4 * 64**3,
        6 * x.nbytes,
    )
    assert (rows["linear_backward"].calls, rows["linear_backward"].flops) == (2, 8 * 64**3)
    assert [row.is_ours for row in profile.rows if row.name.startswith("aten::cos")] == [False]
    assert 50 <= profile.idle_milliseconds < profile.milliseconds
    assert "linear_backward" in str(profile)
    for name, unpack in (("trace.json", bytes), ("trace.json.gz", gzip.decompress)):
        profile.export_chrome_trace(tmp_path / name)
        events = json.loads(unpack((tmp_path / name).read_bytes()))["traceEvents"]
        assert any(event["name"] == "fastops::linear_forward" for event in events)


def test_gives_no_rate_where_the_work_is_unknown():
    x = torch.randn(2, 8, 2, 16)
    with fastops.profile("cpu") as profile:
        F.flash_attention(x, x, x, key_mask=torch.ones(2, 8, dtype=torch.bool))
        F.add(x, x)
        torch.ops.fastops.add(x, x)  # as a compiled graph calls it
        F.mul(x, x)
    rates = {row.name: row.rate() for row in profile.rows}
    assert rates["flash_attention"] == rates["add"] == "" != rates["mul"]


def test_misuse_is_named():
    with fastops.profile("cpu") as profile:
        with pytest.raises(RuntimeError, match="one profiler at a time"), fastops.profile("cpu"):
            pass
        with pytest.raises(RuntimeError, match="after the `with` block"):
            profile.table()
    with pytest.raises(ValueError, match="device is cuda:99"):
        fastops.profile("cuda:99")


def test_a_device_of_zero_is_not_the_default(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises((ValueError, RuntimeError)):
        fastops.profile(0)


def test_times_add_up_and_stay_below_the_ceilings(gpu):
    x, weight = (torch.randn(rows, 4096, device="cuda", dtype=torch.float16) for rows in (16384, 4096))

    def run():
        for _ in range(4):
            F.softmax(F.linear(x, weight), -1)

    run()
    # The quickest of several, since other workers may share the GPU.
    expected = min(time_on_gpu({"run": run}, repeats=1)["run"][0] for _ in range(10))
    random_state, tables = torch.cuda.get_rng_state(), []
    for _ in range(10):
        with fastops.profile() as profile:
            run()
        tables.append(profile.rows)
    quickest = min(tables, key=lambda table: sum(row.milliseconds for row in table))
    rows = {row.name: row for row in quickest}
    # Clocks drift between the runs, but counting the waits twice would be far more.
    assert sum(row.milliseconds for row in quickest) == pytest.approx(expected, rel=0.15)
    assert (rows["linear_forward"].bound, rows["softmax"].bound) == ("compute", "memory")
    assert 0.3 < rows["linear_forward"].of_ceiling < 1.3 and 0.3 < rows["softmax"].of_ceiling < 1.3
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
