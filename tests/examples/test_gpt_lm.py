import codecs
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import gpt_lm
from tests.examples.running import run_example

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TEXT = "Où est la bibliothèque?\nIt\u2019s 5 € away.\n" * 20
WORLD_TEXT = "Привет, 世界 😀 مرحبا\n" * 20


def test_trains_on_the_built_in_text(device, monkeypatch, capsys):
    run_example(monkeypatch, gpt_lm, "--steps", 40, "--device", device)
    output = capsys.readouterr().out
    assert float(re.search(r"validation loss: (\S+)", output)[1]) < math.log(100) - 1.3
    assert re.search(r"tokens per second: [\d,]+\nsample:\n.{300}", output, re.DOTALL)


def test_runs_as_a_program_on_a_short_file_in_any_script(tmp_path, monkeypatch):
    (tmp_path / "a b.txt").write_text(WORLD_TEXT, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, ROOT / "examples" / "gpt_lm.py", "--steps", "1", "--data", "a b.txt"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "No GPU was found" in result.stdout and f"{len(WORLD_TEXT)} characters" in result.stdout


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_reads_text_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert gpt_lm.read_text(tmp_path / "text") == TEXT


def test_one_broken_byte_does_not_change_the_encoding(tmp_path):
    (tmp_path / "text").write_bytes(WORLD_TEXT.encode() + b"\xe4")
    assert gpt_lm.read_text(tmp_path / "text") == WORLD_TEXT + "\ufffd"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (codecs.BOM_UTF8 + b"\r\n", "it is empty"),
        (b"short", "it has 5 characters"),
        (bytes(range(256)), "not a text file"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, monkeypatch, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"\Agpt_lm: cannot train on \S+text: .*{message}.*\Z"):
        run_example(monkeypatch, gpt_lm, "--data", tmp_path / "text")


@pytest.mark.parametrize(
    ("option", "value", "message"), [("--device", "cuda:99", "no device 'cuda:99'"), ("--steps", 0, "at least 1")]
)
def test_a_bad_option_gets_one_line(monkeypatch, option, value, message):
    with pytest.raises(SystemExit, match=message):
        run_example(monkeypatch, gpt_lm, option, value)
