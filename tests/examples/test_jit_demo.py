import runpy
import sys
from pathlib import Path


def test_the_demo_prints_its_kernels_and_agrees_with_torch(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jit_demo.py", "--device", device, "--backward"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "jit_demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("__global__") == 3 and "The gradients agree" in printed
