"""The guide to porting a model, and its program."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

from examples import porting
from tests.examples.running import run_example
from tests.test_docs import read


def test_every_stage_trains_as_the_model_was_written(device):
    data = torch.randint(512, (2, 4, 32), device=device)
    steps = [porting.training_step(stage, porting.CPU_SIZES, *data) for stage in porting.STAGES.values()]
    written, *ported = [[step().item() for _ in range(4)] for step in steps]
    assert written[-1] < written[0] - 0.1
    for losses in ported:
        assert losses == pytest.approx(written, rel=2e-3)


@pytest.mark.cpu
def test_the_program_runs_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run_example(monkeypatch, porting, "--batch", 1)
    assert re.findall(r"^(.*?) +loss after", capsys.readouterr().out, re.MULTILINE) == list(porting.STAGES)
    with pytest.raises(SystemExit, match="at least 1"):
        run_example(monkeypatch, porting, "--batch", 0)


def test_the_guide_quotes_the_program():
    program = Path(porting.__file__).read_text(encoding="utf-8")
    snippets = re.findall(r"```python\n(.*?)\n```", read("docs/porting.md"), re.DOTALL)
    assert snippets and [each for each in snippets if textwrap.indent(each, 8 * " ").lstrip() not in program] == []
