"""gpu-record.json says which kernel sources have passed on a GPU, since CI has none.

A whole test run on a GPU writes it, and a later run of some tests clears those of its failures that then pass.
 `python -m tests.gpu_record` lists the families that have changed since.
"""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

from fastops import fusion
from fastops.toolchain import sources

RECORD = Path(__file__).with_name("gpu-record.json")


def tokens_of(text):
    """Without layout, comments and the order of includes, whose changes need no new run."""
    text = "\n".join(sorted(text.splitlines(), key=lambda line: line if line.startswith("#include") else ""))
    tokens = re.findall(r'"(?:\\.|[^"\\\n])*"|//.*|\w+|\S', text)
    return " ".join(token for token in tokens if not token.startswith("//"))


def digest(family):
    if family == "fusion":  # Its kernels are generated, so the generator is their source.
        folder = Path(fusion.__file__).parent
        return sources.digest([*folder.glob("*.py"), *folder.glob("include/*.cuh")], [])
    return sources.hash_of(map(tokens_of, sources.texts_of(sources.translation_units(family), [sources.CSRC])))


class Recorder:
    """A pytest plugin. A test counts for each family whose ops it called."""

    def __init__(self, config):
        option = config.option
        picked = option.keyword or option.deselect or getattr(option, "lf", False)
        picked = picked or option.markexpr not in ("", "cuda")
        self.is_whole_run = config.args_source == pytest.Config.ArgsSource.TESTPATHS and not picked
        self.outcomes = {}
        self.counts = defaultdict(Counter)
        self.failing = defaultdict(list)
        self.card = None

    def pytest_collectreport(self, report):
        self.is_whole_run &= not report.failed

    def pytest_runtest_logreport(self, report):
        if not report.passed or report.when == "call":
            self.outcomes[report.nodeid] = report.outcome
        if report.when == "teardown" and (ran := dict(report.user_properties).get("gpu")):
            self.card, families = ran
            for family in families:
                self.counts[family][self.outcomes[report.nodeid]] += 1
                self.failing[family] += [report.nodeid] * (self.outcomes[report.nodeid] == "failed")

    def pytest_sessionfinish(self, session, exitstatus):
        finished = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not session.shouldfail
        if self.is_whole_run and finished and self.card:
            record = {
                family: {
                    "sources": digest(family),
                    "card": self.card,
                    "torch": torch.__version__,
                    "passed": counts["passed"],
                    "failed": sorted(self.failing[family]),
                }
                for family, counts in sorted(self.counts.items())
            }
            RECORD.write_text(json.dumps(record, indent=2) + "\n")
        elif self.card and RECORD.exists():
            clear_failures({test for test, outcome in self.outcomes.items() if outcome == "passed"})


def clear_failures(passed):
    record = json.loads(RECORD.read_text())
    mended = [entry for family, entry in record.items() if entry["failed"] and entry["sources"] == digest(family)]
    for entry in mended:
        entry["passed"] += len(passed.intersection(entry["failed"]))
        entry["failed"] = [test for test in entry["failed"] if test not in passed]
    if mended:
        RECORD.write_text(json.dumps(record, indent=2) + "\n")


def unchecked_families():
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    passed = {(family, entry["sources"]) for family, entry in record.items() if not entry["failed"]}
    return [family for family in [*sources.families(), "fusion"] if (family, digest(family)) not in passed]


if __name__ == "__main__":
    print("Families whose present sources have no clean run on a GPU:", ", ".join(unchecked_families()) or "none")
