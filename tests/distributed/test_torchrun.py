"""Real processes that meet on loopback. Two ranks share one GPU through gloo, and one alone has NCCL."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import gpt_lm
from tests.examples.running import run_example
from tests.examples.test_gpt_lm import TEXT

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def torchrun(ranks, *program):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": first_gpu}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [*launcher, *map(str, program)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout


def test_two_ranks_agree_with_one_whole_model(device):
    pytest.importorskip("transformers")
    output = torchrun(2, "-m", "tests.distributed.program", device)
    assert "ranks: 2, over gloo" in output and output.endswith("all checks passed\n")  # Gloo may print too.


def test_muon_and_compact_state_on_shards_and_replicas(device, tmp_path):
    output = torchrun(4 if device == "cpu" else 2, "-m", "tests.distributed.optimizers", device, tmp_path)
    assert output.endswith("all checks passed\n")


def test_muon_s_exchange_on_one_nccl_rank(gpu, tmp_path):
    output = torchrun(1, "-m", "tests.distributed.optimizers", "cuda", tmp_path)
    assert "ranks: 1, over nccl" in output and output.endswith("all checks passed\n")


def validation_loss(output):
    (loss,) = re.findall(r"validation loss: (\S+)", output)
    return float(loss)


@pytest.fixture
def example(tmp_path):
    (tmp_path / "text").write_text(TEXT[:400], encoding="utf-8")
    return "examples/gpt_lm.py", "--steps", 6, "--data", tmp_path / "text", "--encoding", "utf-8"


def test_the_example_learns_the_same_under_ddp_and_fsdp(device, example):
    ddp, fsdp = (validation_loss(torchrun(2, *example, "--device", device, *more)) for more in ([], ["--fsdp"]))
    assert ddp < 2.9 and fsdp == pytest.approx(ddp, abs=0.03)  # Untrained, it is above 3.1.


def test_the_example_learns_with_muon_under_fsdp(device, example):
    assert validation_loss(torchrun(2, *example, "--device", device, "--fsdp", "--optimizer", "muon")) < 2.9


def test_the_example_on_one_nccl_rank(gpu, example):
    output = torchrun(1, *example, "--fsdp")
    assert "ranks: 1, over nccl" in output and validation_loss(output) < 2.9


def test_fsdp_without_torchrun_gets_one_line(monkeypatch):
    with pytest.raises(SystemExit, match="--fsdp needs torchrun"):
        run_example(monkeypatch, gpt_lm, "--fsdp", "--device", "cpu")
