"""The dashboard in a browser, on a desktop and on a phone."""

import importlib.util
import itertools
import math
import shutil
from pathlib import Path
from urllib.parse import urlparse

import pytest
import torch

import fastops
from fastops.monitor import RunLog
from tests.missing import skip_except_in_ci
from tests.monitor.browser import Chart, serving, until
from tests.monitor.logs import append, finished_run, gauges, record, start, values

pytestmark = pytest.mark.slow

MARKUP = "<b>bold</b> & $$x^2$$ {{ 名前 }}"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not (chromium and all(map(importlib.util.find_spec, ("bokeh", "playwright")))):
        skip_except_in_ci("Chromium, bokeh or playwright is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    """One for all tests, since it is slow to start. Its folder does not exist yet."""
    folder = tmp_path_factory.mktemp("dashboard") / "runs"
    with serving(folder) as url:
        yield folder, url


@pytest.fixture
def runs(server):
    yield server[0]
    shutil.rmtree(server[0], ignore_errors=True)


@pytest.fixture(params=[1400, 400])
def page(request, browser, server):
    is_phone, errors, requests = request.param == 400, [], []
    options = {"is_mobile": is_phone, "has_touch": is_phone, "base_url": server[1]}
    with browser.new_page(viewport={"width": request.param, "height": 900}, **options) as page:
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") == request.param
    assert not errors and {urlparse(url).hostname for url in requests} <= {"127.0.0.1", None}


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def with_curves(count):
    return lambda painted: len(painted["lines"]["step"]) == count


def test_runs_come_and_go_in_a_folder_that_did_not_exist(page, runs):
    page.goto("/")
    page.get_by_text(f"{runs}, which does not exist yet").wait_for()
    finished_run(runs / "second", 50, loss=float)
    loss = Chart(page, "loss")
    (color,) = loss.when(with_curves(1))["lines"]["color"]
    finished_run(runs / "first", 80, loss=float)
    lines = loss.when(lambda painted: [steps[-1] for steps in painted["lines"]["step"]] == [80, 50])["lines"]
    assert lines["color"][1] == color != lines["color"][0]
    until(lambda: texts(page, ".card .name") == texts(page, ".bk-inline label") == ["first", "second"])
    shutil.rmtree(runs / "second")
    loss.when(with_curves(1))
    until(lambda: texts(page, ".card .name") == ["first"])


def test_points_arrive_while_a_run_trains_and_names_stay_text(page, runs):
    finished_run(runs / "earlier", 40, loss=float)
    model, x = fastops.nn.Linear(8, 8), torch.randn(16, 8)
    optimizer, steps = fastops.optim.SGD(model.parameters(), lr=0.1), itertools.count(1)

    def train():
        (loss := fastops.functional.mse_loss(model(x), x)).backward()
        optimizer.step()
        optimizer.zero_grad()
        log.step(next(steps), loss=loss, items=len(x), **{MARKUP: 1})

    page.goto("/")
    loss = Chart(page, "loss")
    with RunLog(runs / "live", name=MARKUP, unit=MARKUP, optimizer=optimizer, profile_every=1000, device="cpu") as log:
        seen = loss.when(with_curves(2), train)["lines"]["step"][1][-1]
        painted = loss.when(lambda painted: painted["lines"]["step"][1][-1] > seen + 40, train)
        assert painted["lines"]["step"][0] == list(range(1, 41)) and painted["x"][1] > seen + 40
        page.get_by_role("cell", name="optimizer_step").wait_for()
        assert texts(page, ".state") == ["finished", "running"]
    assert MARKUP in loss.read(5)[1] and texts(page, ".bk-inline label") == ["earlier", MARKUP]
    assert texts(page, ".card .name")[1] == MARKUP and page.locator("b").count() == 0
    assert page.get_by_role("heading", name=MARKUP).count() == 2


def test_one_readout_gives_each_run_s_exact_value(page, runs):
    losses = {"a": lambda step: step % 7 / 3, "b": lambda step: 1 / step, "short": lambda step: step + 0.5}
    for name, loss in losses.items():
        finished_run(runs / name, 100 if name == "short" else 20_000, loss=loss)
    page.goto("/")
    chart = Chart(page, "loss")
    assert len(chart.when(with_curves(3))["lines"]["step"][0]) == 500
    step, readings = chart.read(12_345)
    assert abs(step - 12_345) < 100 and readings.pop("short") == "at 100 100.5"
    assert {name: float(text) for name, text in readings.items()} == {name: losses[name](step) for name in "ab"}
    box = page.locator(".readout").bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= page.viewport_size["width"]
    chart.zoom(12_000, 13_000)
    chart.zoom(12_320, 12_370)
    assert chart.read(12_345)[0] == 12_345
    if page.viewport_size["width"] == 400:
        page.mouse.move(0, 0)
        x, y = chart.place_of(12_360)
        page.touchscreen.tap(x, y)
        page.get_by_text("step 12,360").wait_for()
        page.wait_for_timeout(1000)
        assert chart.readout()[0] == 12_360  # It outlasts the touch.


def test_a_hidden_run_leaves_the_charts_and_stays_hidden(page, runs):
    finished_run(runs / "high", 50, loss=lambda step: 1000 + step)
    finished_run(runs / "low", 50, loss=float)
    page.goto("/")
    loss = Chart(page, "loss")
    colors = loss.when(with_curves(2))["lines"]["color"]
    page.get_by_label("high").uncheck()
    assert loss.when(lambda painted: painted["y"][1] < 60)["lines"]["color"] == colors[1:]
    assert list(loss.read(25)[1]) == texts(page, ".card .name") == ["low"]
    finished_run(runs / "another", 50, loss=float)
    assert colors[0] not in loss.when(with_curves(2))["lines"]["color"] and not page.get_by_label("high").is_checked()
    page.get_by_role("button", name="hide all").click()
    loss.when(with_curves(0))
    page.get_by_role("button", name="show all").click()
    loss.when(with_curves(3))


def test_a_log_scale_spaces_powers_evenly(page, runs):
    finished_run(runs / "run", 6, loss=lambda step: 10.0 ** (2 - step) * (step < 6))
    page.goto("/")
    loss = Chart(page, "loss")
    loss.panel.get_by_label("log").check()
    painted = loss.when(lambda painted: painted["y"][0] > 0 and len(painted["dot_depths"]) == 5)
    gaps = [lower - upper for upper, lower in itertools.pairwise(painted["dot_depths"])]
    assert gaps == pytest.approx([gaps[0]] * 4, abs=1e-3) and 0.2 < gaps[0] < 0.25
    assert painted["y_labels"] == ["0.001", "0.01", "0.1", "1", "10"] and loss.read(6) == (6, {"run": "0"})
    loss.panel.get_by_label("log").uncheck()
    loss.when(lambda painted: painted["y"][0] < 0 and len(painted["dot_depths"]) == 6)


def test_a_zoom_refines_every_chart_and_its_y_axis_follows(page, runs):
    finished_run(runs / "run", 20_000, loss=lambda step: 1000 / step, throughput=lambda step: 1e6 + step)
    page.goto("/")
    loss, throughput = Chart(page, "loss"), Chart(page, "throughput")
    whole = loss.when(with_curves(1))
    first, second = loss.zoom(10_000, 12_000)["lines"]["step"][0][:2]
    assert second - first < 10
    assert loss.when(lambda painted: painted["y"][1] < 1)["y"] == pytest.approx([1 / 12, 1 / 10], rel=0.05)
    assert throughput.when(lambda painted: painted["y"][0] > 0)["y"] == pytest.approx([1_010_000, 1_012_000], abs=400)
    page.mouse.dblclick(*loss.place_of(11_000))
    loss.when(lambda painted: all(painted[key] == whole[key] for key in ("x", "y", "lines")))


def test_many_runs_have_a_colour_each_and_do_not_bury_the_curves(page, runs):
    for run in range(30):
        finished_run(runs / f"run-{run:02}", 40, loss=float)
    page.goto("/")
    colors = Chart(page, "loss").when(with_curves(30))["lines"]["color"]
    boxes = page.locator(".bk-inline input").evaluate_all("all => all.map((box) => getComputedStyle(box).accentColor)")
    assert len(set(colors)) == 30 and boxes == [f"rgb{tuple(bytes.fromhex(color[1:]))}" for color in colors]
    assert page.get_by_role("heading", name="Curves").bounding_box()["y"] < 900
    (last := page.locator(".card").last).scroll_into_view_if_needed()
    place = last.bounding_box()["y"]
    append(runs / "run-29", values(41, loss=1))
    last.get_by_text("41", exact=True).wait_for()
    assert last.bounding_box()["y"] == place  # A refresh does not scroll the cards back.


def test_an_open_page_follows_a_restart_with_other_runs(page, tmp_path):
    for name in ("old/a", "old/b", "new/c"):
        finished_run(tmp_path / name, 40, loss=lambda step, name=name: ord(name[-1]))
    loss = Chart(page, "loss")
    with serving(tmp_path / "old") as url:
        page.goto(url)
        first_color, _ = loss.when(with_curves(2))["lines"]["color"]
    page.get_by_text("The server is gone").wait_for()
    with serving(tmp_path / "new", port=urlparse(url).port):
        page.get_by_label("c", exact=True).wait_for()
        lines = loss.when(with_curves(1))["lines"]
        assert lines["mean"] == [[ord("c")] * 40] and lines["color"] == [first_color]
        assert texts(page, ".card .name") == ["c"] and page.get_by_text("The server is gone").is_hidden()


def test_states_are_told_apart(page, runs):
    for name, error in (("interrupted", KeyboardInterrupt()), ("failed", MemoryError(MARKUP))):
        with pytest.raises(type(error)), RunLog(runs / name, device="cpu"):
            raise error
    RunLog(runs / "finished", device="cpu").close()
    for name in ("stalled", "killed"):
        append(runs / name, start(name, ago=102), values(1, ago=101), values(2, ago=100))
    shutil.copytree(Path(__file__).parent / "version1", runs / "version1")
    expected = {name: name for name in ("running", "stalled", "finished", "interrupted", "failed")}
    expected |= {"killed": "failed", "größe 1": "ended"}
    with RunLog(runs / "running", device="cpu") as log:
        log.step(1, loss=1)
        page.goto("/")
        until(
            lambda: dict(zip(texts(page, ".card .name"), texts(page, ".state"), strict=False)) == expected,
            lambda: append(runs / "stalled", gauges(2)),
        )
    assert f"MemoryError: {MARKUP}" in texts(page, ".warning") and page.locator("b").count() == 0
    assert Chart(page, "loss").when(with_curves(2))["lines"]["mean"][1] == [1 / step for step in range(1, 13)]


def test_a_nan_is_marked_and_the_line_goes_on(page, runs):
    finished_run(runs / "run", 20_000, loss=lambda step: 2 if step % 30 else math.nan, broken=lambda step: math.inf)
    page.goto("/")
    loss = Chart(page, "loss")
    painted = loss.when(with_curves(1))
    assert set(painted["lines"]["mean"][0]) == {2} and painted["lines"]["step"][0][-1] > 19_900
    assert {step % 30 for step in painted["marks"]["step"]} == {0} and 0 < painted["mark_depths"][0] < 0.1
    loss.zoom(9_500, 10_500)
    assert loss.zoom(9_975, 10_035)["marks"]["step"] == [9_990, 10_020] and loss.read(9_990)[1] == {"run": "NaN"}
    assert Chart(page, "broken").read(10_000)[1] == {"run": "Infinity"}


def test_a_value_for_an_earlier_step_spoils_neither_card_nor_curve(page, runs):
    with RunLog(runs / "run", device="cpu") as log:
        for step in (10, 20, 40):
            log.step(step, loss=step)
        page.goto("/")
        log.record(30, loss=33)
    lines = Chart(page, "loss").when(lambda painted: len(painted["dots"]["step"]) == 4)["lines"]
    assert (lines["step"], lines["mean"]) == ([[10, 20, 30, 40]], [[10, 20, 33, 40]])
    assert texts(page, ".figure")[:2] == ["40", "40"]


def test_a_quantity_logged_once_can_be_read(page, runs):
    with RunLog(runs / "run", device="cpu") as log:
        for step in range(1, 101):
            log.step(step, loss=1)
        log.record(100, accuracy=torch.tensor(0.9137))
    page.goto("/")
    accuracy = Chart(page, "accuracy")
    painted = accuracy.when(lambda painted: painted["dot_depths"])
    assert painted["dot_depths"] == pytest.approx([0.5], abs=0.01) and painted["y"][1] - painted["y"][0] < 0.2
    assert accuracy.read(20) == (100, {"run": "0.9137"})


def test_many_quantities_leave_the_built_in_charts_near_the_top(page, runs):
    layers = {f"gradient/{layer:02}": float for layer in range(60)}
    finished_run(runs / "run", 5, **layers, loss=float, val_loss=float, throughput=float, step_seconds=float)
    page.goto("/")
    page.get_by_text("24 of 64").wait_for()
    titles = [title.split("/0")[0] for title in texts(page, "h3")[:6]]
    assert titles == ["loss", "val_loss", "gradient", "gradient", "throughputtokens/s", "step timems"]
    page.get_by_placeholder("filter").fill("GRADIENT/59")
    until(lambda: texts(page, "h3") == ["gradient/59"])
    assert Chart(page, "gradient/59").read(3) == (3, {"run": "3"})


def test_tick_labels_differ(page, runs):
    quantities = {"loss": lambda i: 2.5 + i * 1e-6, "tiny": lambda i: i * 1e-9, "large": lambda i: 4e8 + i}
    quantities["huge"] = lambda i: i * 1e30
    logged = [values(1_000_000 + i, **{name: of(i) for name, of in quantities.items()}) for i in range(20)]
    append(runs / "run", start("run"), *logged)
    page.goto("/")
    for name in quantities:
        painted = Chart(page, name).when(with_curves(1))
        for labels in (painted["x_labels"], painted["y_labels"]):
            assert len(set(labels)) == len(labels) >= 2 and max(map(len, labels)) < 12, labels


def test_nothing_overflows_or_is_squeezed(page, runs):
    row = {"name": "aten::" + "long" * 30, "is_ours": True, "calls": 1200, "milliseconds": 123.4, "flops": 8 * 10**13}
    row |= {"bytes": 1, "bound": "compute", "of_ceiling": 0.8}
    card = {"utilization": 100, "memory_used": 139 << 30, "memory_total": 140 << 30, "power": 699, "power_limit": 700}
    for name in ("gpt2_124m_lr3e-4_warmup2000_" * 3, "b"):
        append(
            runs / name,
            start(name, gpu="NVIDIA H100 80GB HBM3"),
            values(1_234_567, loss=1.234e-5, throughput=344_200, step_seconds=1.2345),
            gauges(1_234_567, **card, temperature=61),
            record("profile", step=11, milliseconds=200, rows=[row]),
        )
    page.goto("/")
    Chart(page, "loss").when(with_curves(2))
    overflows = "all => all.filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.innerText)"
    for width in (700, page.viewport_size["width"]):
        page.set_viewport_size({"width": width, "height": 900})
        until(lambda: not page.locator(".card, .figure, .chart").evaluate_all(overflows))
        assert page.evaluate("innerWidth") == width  # A phone lays out 980 pixels if there is no viewport tag.
        Chart(page, "loss").when(lambda painted: painted["width"] > 200)
        assert page.locator(".op").first.bounding_box()["width"] > 100


@pytest.mark.parametrize("page", [400], indirect=True)
def test_a_finger_on_a_chart_zooms_sideways_and_scrolls_upwards(page, runs):
    finished_run(runs / "run", 100, **{name: float for name in ("loss", *"abcdef")})
    page.goto("/")
    loss, screen = Chart(page, "loss"), page.context.new_cdp_session(page)

    def swipe(x, y, right, down):
        for kind, share in (("touchStart", 0), *(("touchMove", part / 5) for part in range(1, 6))):
            finger = {"x": x + share * right, "y": y + share * down}
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    loss.when(lambda painted: painted["x"][0] > 30, lambda: swipe(*loss.place_of(40), right=100, down=0))
    place, before = loss.place_of(60), page.evaluate("scrollY")
    swipe(*place, right=0, down=-150)
    until(lambda: page.evaluate("scrollY") > before + 50)
