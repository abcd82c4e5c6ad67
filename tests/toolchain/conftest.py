import pytest
import torch

from fastops.toolchain import BuildError, sources, toolkit
from tests.missing import skip_except_in_ci

BINDING = """
#include "toy/answer.h"
extern "C" __attribute__((visibility("default"))) int answer() { return kAnswer; }
"""


@pytest.fixture
def toy_sources(tmp_path, monkeypatch):
    """An empty cache, and a csrc/ with one tiny family."""
    if torch.version.cuda is None:
        pytest.skip("this torch was built without CUDA")
    family = tmp_path / "csrc" / "toy"
    family.mkdir(parents=True)
    (family / "binding.cpp").write_text(BINDING)
    (family / "answer.h").write_text("constexpr int kAnswer = 42;\n")
    (family / "kernel.cu").write_text("__global__ void kernel() {}\n")
    monkeypatch.setattr(sources, "CSRC", family.parent)
    monkeypatch.setenv("FASTOPS_CACHE", str(tmp_path / "cache"))
    return family


@pytest.fixture
def nvcc():
    try:
        toolkit.find_toolkit()
    except BuildError as error:
        skip_except_in_ci(str(error))
