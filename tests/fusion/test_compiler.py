"""NVRTC, and the cache on disk."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastops import BuildError, fuse
from fastops.fusion import compiler
from tests.fusion.test_operations import BINARY, UNARY
from tests.missing import skip_except_in_ci

SOURCE = fuse(lambda x, y, b: torch.relu(x * y + b)).source(*[torch.ones(8)] * 3)


def test_every_operation_compiles(nvrtc):
    def everything(x, y, n, count):
        total = sum(f(x) for f in UNARY) + sum(f(x, y) for f in BINARY)
        return total.where(total.isfinite(), -torch.inf), (n.abs() * count ^ n.sign()).clamp(-(2**63), 5), x.half()

    x = torch.ones(1)
    assert compiler.cubin(fuse(everything).source(x, x, x.long(), 3), 90).is_file()


def cuobjdump():
    """Triton, which CUDA builds of torch install, brings one."""
    triton = importlib.util.find_spec("triton")
    bundled = triton and shutil.which("cuobjdump", path=Path(triton.origin).parent / "backends/nvidia/bin")
    return shutil.which("cuobjdump") or bundled or skip_except_in_ci("no cuobjdump")


def test_accesses_are_16_bytes_wide_and_nothing_spills(nvrtc):
    sass = subprocess.run([cuobjdump(), "-sass", compiler.cubin(SOURCE, 90)], capture_output=True, text=True).stdout
    assert sass.count("LDG.E.128") == 3 and sass.count("STG.E.128") == 1
    assert not re.search(r"\b(LDL|STL)\b", sass)


def test_a_cached_kernel_needs_no_nvrtc(nvrtc, monkeypatch):
    path = compiler.cubin(SOURCE, 90)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert compiler.cubin(SOURCE, 90) == path
    for source, capability in [(SOURCE + "\n", 90), (SOURCE, 89)]:
        with pytest.raises(BuildError, match="NVRTC could not be loaded"):
            compiler.cubin(source, capability)
    monkeypatch.setattr(compiler, "_headers", lambda: {b"elementwise.cuh": b"changed"})
    with pytest.raises(BuildError, match="NVRTC could not be loaded"):
        compiler.cubin(SOURCE, 90)


def test_a_failure_leads_with_the_compilers_message(nvrtc):
    with pytest.raises(BuildError, match=r'^kernel.cu\(1\): error: identifier "missing" is undefined'):
        compiler.cubin("__device__ int x = missing;", 90)
