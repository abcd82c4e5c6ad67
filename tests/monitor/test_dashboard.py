import importlib.util
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fastops
from fastops import cli
from fastops.monitor import RunLog
from fastops.monitor.history import History
from tests.missing import skip_except_in_ci

ROOT = Path(__file__).parents[2]
MARKUP = "<b>bold</b> & $$x^2$$ {{ 名前 }}"


def require(found, what):
    if not found:
        skip_except_in_ci(f"{what} is not installed")


@pytest.fixture(autouse=True)
def needs_bokeh():
    require(importlib.util.find_spec("bokeh"), "bokeh")


@pytest.fixture
def page():
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    require(browser, "Chromium")
    require(importlib.util.find_spec("playwright"), "playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(120_000)
        yield page


@contextmanager
def dashboard(*folders):
    command = [sys.executable, "-m", "fastops", "dashboard", "--port", "0", *folders]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Traceback" not in server.stderr.read()


def plotted_steps(page, folder):
    script = "name => Array.from(Bokeh.documents[0]?.get_model_by_name(name)?.data.step ?? [])"
    return page.evaluate(script, f"loss of {folder}")


def until(condition, meanwhile=lambda: None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        meanwhile()
        time.sleep(0.2)


@pytest.mark.slow
def test_points_arrive_while_a_run_trains(page, tmp_path):
    live, long = tmp_path / "live", tmp_path / "long"
    live.mkdir()
    with RunLog(long, device="cpu") as log:
        for step in range(20_000):
            log.step(step, loss=1 / (step + 1))
    model, x = fastops.nn.Linear(8, 8), torch.randn(16, 8)
    optimizer, steps = fastops.optim.SGD(model.parameters(), lr=0.1), iter(range(1, 10**6))

    def train():
        for _ in range(4):
            (loss := fastops.functional.mse_loss(model(x), x)).backward()
            optimizer.step()
            optimizer.zero_grad()
            log.step(next(steps), loss=loss, items=len(x), **{MARKUP: 1})

    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with dashboard(live, long) as url:
        page.goto(url)
        page.get_by_text("waiting for a log").wait_for()
        with RunLog(live, name=MARKUP, unit=MARKUP, optimizer=optimizer, profile_every=1000, device="cpu") as log:
            until(lambda: plotted_steps(page, live), train)
            seen = max(plotted_steps(page, live))
            until(lambda: max(plotted_steps(page, live)) > seen + 12, train)
            page.get_by_role("cell", name="linear_backward").wait_for()
            assert page.locator(".state").all_inner_texts() == ["live", "ended"]
        assert page.locator(".name").first.inner_text() == MARKUP and page.locator("b").count() == 0
        assert page.get_by_role("heading", name=MARKUP).count() == 2
        assert page.get_by_text("No GPU: this run is on the CPU.").count() == 2

        def spacing():
            first, second = plotted_steps(page, long)[:2]
            return second - first

        assert spacing() == 40
        box = page.locator(".bk-events").first.bounding_box()
        middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 3
        page.mouse.move(*middle)
        page.mouse.down()
        page.mouse.move(middle[0] + 40, middle[1], steps=3)
        page.mouse.up()
        until(lambda: spacing() < 10)
        page.mouse.dblclick(*middle)
        until(lambda: spacing() == 40)
    assert not errors and all(request.startswith((url, "data:", "blob:")) for request in requests)


def test_a_card_shows_gauges_and_trouble(tmp_path):
    from fastops.monitor.dashboard.markup import Run, card

    lines = [
        '{"kind":"start","time":1,"format":"fastops-run-log","version":1,"name":"a","unit":"u","gpu":"<card>",'
        '"gauge_problem":null}',
        '{"kind":"values","time":2,"step":7,"values":{"loss":"NaN"}}',
        '{"kind":"gauges","time":3,"step":7,"values":{"power":350,"power_limit":700,"temperature":61}}',
        "damaged\n",
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    (history := History(tmp_path)).poll()
    html = card(Run(history, "not Unicode \udcff", "red"))
    for text in ("&lt;card&gt;", "silent", "/ 700 W", "width:50.0%", "loss is not finite at step 7", "skipped: 1"):
        assert text.encode() in html.encode()


def test_finds_runs_below_a_folder_once_each(tmp_path):
    from fastops.monitor.dashboard.server import find_runs

    for name in "ba":
        RunLog(tmp_path / name, device="cpu").close()
    assert find_runs([tmp_path, tmp_path / "a" / "log.jsonl"]) == [tmp_path / "a", tmp_path / "b"]


def test_what_goes_wrong_gets_one_line(tmp_path, capsys, monkeypatch):
    def complaint(*arguments):
        assert cli.main(["dashboard", *map(str, arguments)]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    assert complaint(tmp_path / "typo").endswith("typo: no such folder")
    assert "expected 0 to 65535" in complaint(tmp_path, "--port", 70000)
    assert "--origin takes HOST:PORT" in complaint(tmp_path, "--port", 0, "--origin", "http://localhost:1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in complaint(tmp_path, "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert "pip install bokeh" in complaint(tmp_path)
