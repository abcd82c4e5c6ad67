"""gpu-record.json says which kernel sources have passed on a GPU, since CI has none.

A whole test run on a GPU writes it. A failure stays until its test passes after a change to the kernels or to the
test's file, since one that merely passes next time is a race or a flaky test. `python -m tests.gpu_record` fails if the
record has a failure, and names the families that have changed since.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

from fastops import fusion
from fastops.toolchain import sources

RECORD = Path(__file__).with_name("gpu-record.json")
NO_FAMILY = "none"  # for a test that fails before it calls an op


def tokens_of(text):
    """Without layout, comments and the order of includes, whose changes need no new run."""
    text = "\n".join(sorted(text.splitlines(), key=lambda line: line if line.startswith("#include") else ""))
    tokens = re.findall(r'"(?:\\.|[^"\\\n])*"|//.*|\w+|\S', text)
    return " ".join(token for token in tokens if not token.startswith("//"))


def digest(family):
    if family == NO_FAMILY:
        return ""
    if family == "fusion":  # Its kernels are generated, so the generator is their source.
        folder = Path(fusion.__file__).parent
        return sources.digest([*folder.glob("*.py"), *folder.glob("include/*.cuh")], [])
    return sources.hash_of(map(tokens_of, sources.texts_of(sources.translation_units(family), [sources.CSRC])))


class Recorder:
    """A pytest plugin. A test counts for each family whose ops it called."""

    def __init__(self, config):
        option = config.option
        picked = option.keyword or option.deselect or getattr(option, "lf", False)
        picked = picked or option.markexpr not in ("", "cuda") or not option.slow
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
            for family in families or [NO_FAMILY] * (self.outcomes[report.nodeid] == "failed"):
                self.counts[family][self.outcomes[report.nodeid]] += 1
                self.failing[family] += [report.nodeid] * (self.outcomes[report.nodeid] == "failed")

    def pytest_sessionfinish(self, session, exitstatus):
        finished = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not session.shouldfail
        if not self.card:
            return
        record = read()
        clear_mended(record, {test for test, outcome in self.outcomes.items() if outcome == "passed"})
        if self.is_whole_run and finished:
            for family in {*self.counts, *record}:
                kept = record.get(family, {"failed": []})
                failed = sorted({*kept["failed"], *self.failing[family]} & self.outcomes.keys())
                record[family] = {
                    "sources": digest(family),
                    "card": self.card,
                    "torch": torch.__version__,
                    "passed": self.counts[family]["passed"],
                    "failed": failed,
                }
                if failed:
                    new = {test: state_of(family, test) for test in self.failing[family]}
                    record[family]["failed_in"] = {**kept.get("failed_in", {}), **new}
            record = {family: entry for family, entry in record.items() if entry["passed"] or entry["failed"]}
        if record != read():
            RECORD.write_text(json.dumps(dict(sorted(record.items())), indent=2) + "\n")


def read():
    return json.loads(RECORD.read_text()) if RECORD.exists() else {}


def state_of(family, test):
    """What a failure is held against."""
    path = Path(__file__).parents[1] / test.partition("::")[0]
    return sources.hash_of([digest(family), path.read_text(encoding="utf-8")])


def clear_mended(record, passed):
    """A test fails in every family that it calls, and a change to any one of them may be what mended it."""
    held = [(family, entry, test) for family, entry in record.items() for test in entry.get("failed_in", {})]
    changed = {
        test for family, entry, test in held if test in passed and entry["failed_in"][test] != state_of(family, test)
    }
    for _, entry, test in held:
        if test in changed and test in entry["failed"]:
            entry["failed"].remove(test)
            del entry["failed_in"][test]


def main():
    record = read()
    newer = [name for name in [*sources.families(), "fusion"] if record.get(name, {}).get("sources") != digest(name)]
    if newer:
        print("Warning: no GPU has run the present sources of", ", ".join(newer))
    failed = sorted({test for entry in record.values() for test in entry["failed"]})
    print("\n".join(f"Failed on a GPU: {test}" for test in failed) or "No failure on a GPU is on record.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
