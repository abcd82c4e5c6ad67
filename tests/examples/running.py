"""Runs an example in this process, as its command line would."""

import sys


def run_example(monkeypatch, example, *arguments):
    monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, arguments)])
    example.main()
