"""The dashboard without a browser."""

import importlib.util
import socket
import sys
import time

import pytest
import torch

import fastops
from fastops import cli
from fastops.monitor import RunLog
from fastops.monitor.history import History
from tests.missing import skip_except_in_ci
from tests.monitor.logs import append, gauges, start, values


@pytest.fixture(autouse=True)
def needs_bokeh():
    if not importlib.util.find_spec("bokeh"):
        skip_except_in_ci("bokeh is not installed")


def page_of(folder):
    """The text that a browser would be sent, and the one run's steps and values in each chart."""
    from bokeh.document import Document
    from bokeh.models import Column, Div

    from fastops.monitor.dashboard.page import show
    from fastops.monitor.dashboard.runs import Runs

    show(Runs([folder]), document := Document())
    document.to_json()
    lines = {
        chart.name: chart.select_one({"name": "lines"}).data
        for chart in document.select({"type": Column})
        if chart.name
    }
    curves = {title: (list(data["step"][0]), list(data["mean"][0])) for title, data in lines.items()}
    return "".join(block.text for block in document.select({"type": Div})), curves


def test_a_real_run_reaches_the_page_with_its_gauges_and_profile(device, tmp_path):
    is_gpu = device == "cuda"
    if is_gpu and not importlib.util.find_spec("pynvml"):
        skip_except_in_ci("nvidia-ml-py is not installed")
    model, x, losses = fastops.nn.Linear(256, 256).to(device), torch.randn(512, 256, device=device), []
    optimizer = fastops.optim.SGD(model.parameters(), lr=0.5)
    with RunLog(tmp_path, optimizer=optimizer, unit="rows", profile_every=100, device=device) as log:
        for step in range(1, 21):
            (loss := fastops.functional.mse_loss(model(x), x)).backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.01)  # a least step time to check
            losses.append(loss.detach())
            log.step(step, loss=loss, items=len(x))
    text, curves = page_of(tmp_path)

    steps = list(range(1, 21))
    assert curves["loss"] == (steps, [loss.item() for loss in losses]) and losses[-1] < losses[0]
    assert curves["learning rate"] == (steps, [0.5] * 20)
    timed, milliseconds = curves["step time"]
    assert timed == [step for step in steps if step not in (1, 11, 12)] and sum(milliseconds) > 5 * len(timed)
    assert curves["throughput"] == (timed, pytest.approx([512e3 / ms for ms in milliseconds], rel=1e-3, abs=1e-3))
    assert ">finished<" in text and ">rows/s<" in text and 'class="warning"' not in text

    gauge_steps, peaks = curves["peak memory"]
    assert gauge_steps[-1] == 20 and peaks[-1] * 2**30 >= x.nbytes
    card_gauges = {"GPU utilization": (0, 100), "GPU power": (1, 2000), "GPU temperature": (1, 120)}
    assert card_gauges.keys() & curves.keys() == (card_gauges.keys() if is_gpu else set())
    if is_gpu:
        assert peaks[-1] * 2**30 == torch.cuda.max_memory_allocated() and torch.cuda.get_device_name() in text
        assert all(least <= curves[title][1][-1] <= most for title, (least, most) in card_gauges.items())
        assert text.count('<div class="label">memory</div>') == 1

    (history := History(tmp_path)).poll()
    product = max(history.profile.rows, key=lambda row: row.flops or 0)
    assert product.is_ours and product.flops == 2 * 512 * 256 * 256 and (product.of_ceiling is not None) == is_gpu
    assert f">{product.name}</td><td>1</td><td>{product.milliseconds:.2f}</td>" in text and product.rate() in text
    assert "step 11 took" in text and ("GPU ms" if is_gpu else "CPU ms") in text


def test_a_card_shows_gauges_and_trouble(tmp_path):
    logged = values(7, loss=float("nan")), gauges(7, power=350, power_limit=700, temperature=61)
    append(tmp_path, start("not Unicode \udcff", gpu="<card>"), *logged, "damaged")
    text, curves = page_of(tmp_path)
    for part in ("&lt;card&gt;", "Unicode ?", "/ 700 W", "width:50.0%", "loss is not finite at step 7", "skipped: 1"):
        assert part in text
    assert curves["GPU power"] == ([7], [350])


def test_finds_runs_below_a_folder_once_each_and_tells_namesakes_apart(tmp_path):
    from fastops.monitor.dashboard.runs import Runs

    for folder, name in (("b", "same"), ("a", "same"), ("c", "own")):
        RunLog(tmp_path / folder, name=name, device="cpu").close()
    (tmp_path / "loop").symlink_to("loop")
    labels = [run.label for run in Runs([tmp_path, tmp_path / "a" / "log.jsonl", tmp_path / "later"]).poll()]
    assert labels == [f"same ({tmp_path / 'a'})", f"same ({tmp_path / 'b'})", "own"]


def test_what_goes_wrong_gets_one_line(tmp_path, capsys, monkeypatch):
    def complaint(*arguments):
        assert cli.main(["dashboard", *map(str, arguments)]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    assert complaint(__file__).endswith("test_dashboard.py: not a folder")
    assert "expected 0 to 65535" in complaint(tmp_path, "--port", 70000)
    assert "--origin takes HOST:PORT" in complaint(tmp_path, "--port", 0, "--origin", "http://localhost:1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in complaint(tmp_path, "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert "pip install bokeh" in complaint(tmp_path)
