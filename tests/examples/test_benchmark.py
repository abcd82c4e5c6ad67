"""The chart of the benchmarks' results."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from examples import benchmark
from tests.examples.running import run_example


def figures_in(chart):
    return json.loads(ElementTree.parse(chart).find(".//{http://purl.org/dc/elements/1.1/}description").text)


def test_the_chart_shows_the_committed_results():
    committed = [list(step) for step in benchmark.read_steps(benchmark.RESULTS)]
    assert figures_in(benchmark.CHART) == committed, "run python examples/benchmark.py"


def test_the_chart_takes_up_a_new_suite_and_a_faster_peer(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    shutil.copy(benchmark.RESULTS / "steps.json", tmp_path)
    race = {"name": "captured toy step, 2x3 tokens", "milliseconds": {"fastops": 4.0, "old": 8.0, "new": 2.0}}
    (tmp_path / "captured.json").write_text(json.dumps({"card": "Card", "torch": "9.9+cu", "results": [race]}))
    run_example(monkeypatch, benchmark, "--results", tmp_path, "--out", tmp_path / "chart.svg")
    texts = ElementTree.parse(tmp_path / "chart.svg").iter("{http://www.w3.org/2000/svg}text")
    styles, lost = {node.text.strip(): node.get("style") for node in texts}, "0.50\N{MULTIPLICATION SIGN} new"
    assert {"GPT-2 124M", "captured toy", lost} <= set(styles) and benchmark.LOST in styles[lost]


def test_the_chart_needs_results(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="has no results"):
        run_example(monkeypatch, benchmark, "--results", tmp_path)
