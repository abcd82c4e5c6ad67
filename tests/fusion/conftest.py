import os
import shutil

import pytest
import torch

from fastops.fusion import execution, op
from tests.conftest import _run_on
from tests.fusion import host


@pytest.fixture
def launches(monkeypatch):
    """Sends CPU tensors through the generated kernels, and lists the source of each launch."""
    if not shutil.which("gcc"):
        pytest.skip("no gcc")
    sources = []

    def launch(source, *rest):
        sources.append(source)
        host.launch(source, *rest)

    def run(program, tensors, numbers, outputs):
        for output in outputs:
            output.fill_(torch.nan if output.is_floating_point() else 1)
        execution.run_kernels(program, tensors, numbers, outputs, launch)

    monkeypatch.setattr(op, "run_plain", run)
    torch.manual_seed(0)
    return sources


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.cpu), "host", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def target(request, monkeypatch):
    """The device for a test that runs three ways: plain, as generated source on the host, and on a GPU."""
    torch.manual_seed(0)
    if request.param == "host":
        launched = request.getfixturevalue("launches")
        yield "cpu"
        assert launched
    else:
        for backend in _run_on(request, monkeypatch):
            yield backend.device


@pytest.fixture(scope="session")
def _cubin_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cubins")


@pytest.fixture
def nvrtc(_cubin_cache, monkeypatch):
    """With a cache that is empty when the tests start."""
    if torch.version.cuda is None and not os.environ.get("CI"):
        pytest.skip("a CPU build of torch brings no NVRTC")
    monkeypatch.setenv("FASTOPS_CACHE", str(_cubin_cache))
