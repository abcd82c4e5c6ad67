import codecs
import importlib.util
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import gpt_lm
from tests.examples.running import run_example
from tests.missing import skip_except_in_ci

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TEXT = "Où est la bibliothèque?\nIt\u2019s 5 € away.\n" * 20
WORLD_TEXT = "Привет, 世界 😀 مرحبا\n" * 20


@pytest.fixture
def detector():
    if importlib.util.find_spec("chardet") is None:
        skip_except_in_ci("chardet is not installed")


@pytest.mark.parametrize("more", [[], ["--optimizer", "muon"], ["--experts", 4]], ids=["adamw", "muon", "experts"])
def test_trains_on_the_built_in_text(device, monkeypatch, capsys, more):
    run_example(monkeypatch, gpt_lm, "--steps", 40, "--device", device, *more)
    output = capsys.readouterr().out
    assert float(re.search(r"validation loss: (\S+)", output)[1]) < math.log(100) - 1.3
    assert re.search(r"tokens per second: [\d,]+\nsample:\n.{300}", output, re.DOTALL)


@pytest.mark.float8
def test_the_float8_flag(device, monkeypatch, capsys, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    text = ("--data", tmp_path / "text", "--encoding", "utf-8")
    run_example(monkeypatch, gpt_lm, "--steps", 3, "--device", device, *text, "--float8")
    output = capsys.readouterr().out
    assert re.search(r"^(8|24) layers are in FP8, and 3 are not", output, re.MULTILINE)
    assert math.isfinite(float(re.search(r"validation loss: (\S+)", output)[1]))


def test_a_run_with_muon_resumes_only_with_muon(monkeypatch, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    common = ("--device", "cpu", "--data", tmp_path / "text", "--encoding", "utf-8", "--run-dir", tmp_path / "run")
    run_example(monkeypatch, gpt_lm, *common, "--steps", 1, "--optimizer", "muon")
    with pytest.raises(gpt_lm.CheckpointError, match="its class is MuonAdamW in the file, and AdamW here"):
        run_example(monkeypatch, gpt_lm, *common, "--steps", 2, "--resume")
    run_example(monkeypatch, gpt_lm, *common, "--steps", 2, "--resume", "--optimizer", "muon")


def test_runs_as_a_program_on_a_short_file_in_any_script(detector, tmp_path, monkeypatch):
    (tmp_path / "a b.txt").write_text(WORLD_TEXT, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, ROOT / "examples" / "gpt_lm.py", "--steps", "1", "--data", "a b.txt"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "No GPU was found" in result.stdout and f"{len(WORLD_TEXT)} characters" in result.stdout


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_reads_text_as_people_save_it(detector, tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert gpt_lm.read_text(tmp_path / "text") == TEXT


def test_one_broken_byte_does_not_change_the_encoding(detector, tmp_path):
    (tmp_path / "text").write_bytes(WORLD_TEXT.encode() + b"\xe4")
    assert gpt_lm.read_text(tmp_path / "text") == WORLD_TEXT + "\ufffd"


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("今日は天気が良いので、公園まで歩いて行きました。\n", "shift_jis"),
        ("今日は天気が良いので、公園まで歩いて行きました。\n", "euc_jp"),
        ("今天天气很好 我们一起去公园散步吧。\n", "gb18030"),
        ("오늘은 날씨가 좋아서 공원까지 걸어갔습니다.\n", "euc_kr"),
        ("Сегодня хорошая погода, и мы пошли гулять в парк.\n", "cp1251"),
        ("Où est la bibliothèque?\n", "utf-16-le"),
    ],
)
def test_reads_other_encodings_and_says_which(detector, tmp_path, capsys, line, encoding):
    (tmp_path / "text").write_text(line * 20, encoding=encoding)
    assert gpt_lm.read_text(tmp_path / "text") == line * 20
    assert (line * 20).encode(re.search(r"read as (\S+);", capsys.readouterr().err)[1]) == (line * 20).encode(encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_accents_may_come_late_in_a_long_text(detector, tmp_path, encoding):
    text = "Nothing but plain words for a long while.\n" * 9000 + TEXT
    (tmp_path / "text").write_text(text, encoding=encoding)
    assert gpt_lm.read_text(tmp_path / "text") == text


def test_a_named_encoding_needs_no_detector(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "text").write_bytes(codecs.BOM_UTF8 + TEXT.encode() + b"\x92" + TEXT.encode())
    assert gpt_lm.read_text(Path("~/text"), "utf-8") == TEXT + "\ufffd" + TEXT
    with pytest.raises(SystemExit, match="pip install chardet"):
        run_example(monkeypatch, gpt_lm, "--data", "~/text")
    with pytest.raises(SystemExit, match="unknown encoding: utf-9"):
        run_example(monkeypatch, gpt_lm, "--data", "~/text", "--encoding", "utf-9")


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
def test_a_bad_file_gets_one_line(detector, tmp_path, monkeypatch, content, message):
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
