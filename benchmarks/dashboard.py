"""Times how long the dashboard takes to open many long runs, in Chromium. It needs no GPU."""

import argparse
import dataclasses
import math
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from fastops.monitor import RunLog
from fastops.monitor.breakdown import Row
from fastops.monitor.dashboard.runs import Runs
from fastops.monitor.log_file import LogFile, Record

_STEP_SECONDS = 0.05
_IS_DRAWN = """runs => {
    const page = window.Bokeh?.documents[0], lines = page?.get_model_by_name("loss")?.children[1].renderers[0]
    return page?.is_idle && lines.data_source.data.step.length == runs
}"""


def write_run(folder: Path, steps: int) -> None:
    """Made-up numbers in the records of a run on a GPU: four values each step, gauges each second, and profiles."""
    RunLog(folder, unit="tokens", device="cpu").close()
    records: list[Record] = []
    start, floor = time.time() - steps * _STEP_SECONDS, random.uniform(2, 3)
    for step in range(1, steps + 1):
        seconds = round(random.gauss(_STEP_SECONDS, 1e-3), 9)
        values = {
            "learning_rate": 3e-4 * (1 + math.cos(math.pi * step / steps)),
            "loss": floor + 8 / step**0.3 + random.gauss(0, 0.05),
            "step_seconds": seconds,
            "throughput": round(16384 / seconds, 3),
        }
        when = {"time": round(start + step * _STEP_SECONDS, 3), "step": step}
        records.append({"kind": "values", **when, "values": values})
        if step % round(1 / _STEP_SECONDS) == 0:
            gauges = {"peak_memory": 8 << 30, "memory_used": 10 << 30, "memory_total": 80 << 30, "power_limit": 700.0}
            gauges |= {name: random.randint(60, 99) for name in ("utilization", "power", "temperature")}
            records.append({"kind": "gauges", **when, "values": gauges})
        if step % 1000 == 11:
            rows = [dataclasses.asdict(Row(f"op {index}", True, 12, 10 / index)) for index in range(1, 25)]
            records.append({"kind": "profile", **when, "milliseconds": 50.0, "rows": rows})
    file = LogFile(folder)
    file.append(records)
    file.close()


def time_opening(browser: Browser, folder: Path, runs: int) -> dict[str, float]:
    start = time.monotonic()
    Runs([folder]).poll()
    reading, start = time.monotonic() - start, time.monotonic()
    command = [sys.executable, "-m", "fastops", "dashboard", "--port", "0", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            starting = time.monotonic() - start
            with browser.new_page(viewport={"width": 1400, "height": 900}) as page:  # with an empty cache
                start = time.monotonic()
                page.goto(url)
                page.wait_for_function(_IS_DRAWN, arg=runs)
                page.screenshot()  # A canvas becomes pixels only after it is drawn.
                opening = time.monotonic() - start
        finally:
            server.terminate()
    return {"the server starts": starting, "of which reading the logs": reading, "the page opens": opening}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dashboard", description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        parser.error("neither chromium nor google-chrome is on PATH")
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        for run in range(arguments.runs):
            write_run(Path(name, f"run-{run:02}"), arguments.steps)
        browser = playwright.chromium.launch(executable_path=chromium)
        trials = [time_opening(browser, Path(name), arguments.runs) for _ in range(arguments.trials)]
    for stage in trials[0]:
        seconds = [trial[stage] for trial in trials]
        print(f"{stage}: {statistics.median(seconds):.1f} s (from {min(seconds):.1f} to {max(seconds):.1f})")


if __name__ == "__main__":
    main()
