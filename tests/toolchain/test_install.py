"""Installs the package as users do, and runs it from outside the checkout.

Each environment is new, and borrows torch from this one. Builds are isolated, so they need a package index.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from fastops.fusion.compiler import INCLUDE
from fastops.toolchain import sources
from fastops.toolchain.toolkit import find_ninja
from tests.missing import skip_except_in_ci

pytestmark = [pytest.mark.cpu, pytest.mark.slow]
ROOT = Path(__file__).parents[2]
SITE = Path(sysconfig.get_path("purelib", vars={"base": "."}))
MAIN_JOB = """
import json, torch, fastops
from fastops.fusion.compiler import INCLUDE
from fastops.models import GPT, GPTConfig
from fastops.toolchain import sources

torch.manual_seed(0)
model = GPT(GPTConfig(vocab_size=32, context_length=16, layers=1, width=32, heads=2))
optimizer, tokens, losses = fastops.optim.AdamW(model.parameters(), lr=1e-2), torch.arange(17)[None], []
for _ in range(10):
    loss = model(tokens[:, :-1], tokens[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
torch.compile(torch.nn.Linear(2, 2), backend="fastops", options={"inductor": False})(torch.ones(2))
print(json.dumps({
    "rewrites": [entry.what for entry in fastops.backend.report().rewritten],
    "losses": losses,
    "torch": [torch.__version__, torch.__file__],
    "csrc": fastops.include_dir(),
    "families": {family: sources.family_digest(family) for family in sources.families()},
    "fusion": sources.digest(INCLUDE.iterdir(), []),
}))
"""


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A venv on a machine with g++ and git, but no GPU and no nvcc on PATH."""

    def __init__(self, folder):
        self.folder, self.site = folder, folder / "venv" / SITE
        run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        (self.site / "borrowed.pth").write_text(f"{self._borrow_packages()}\n")
        for tool in ("c++", "g++", "gcc", "as", "ld", "sh", "git"):
            (folder / "venv" / "bin" / tool).symlink_to(shutil.which(tool))
        (folder / "venv" / "bin" / "ninja").symlink_to(find_ninja())
        hidden = ("PYTHONPATH", "CUDA_HOME", "CUDA_PATH", "CC", "CXX")
        self.variables = {name: value for name, value in os.environ.items() if name not in hidden}
        self.variables |= {"PATH": str(folder / "venv" / "bin"), "CUDA_VISIBLE_DEVICES": ""}
        self.variables |= {"FASTOPS_CACHE": str(folder / "cache"), "UV_CACHE_DIR": str(folder / "uv")}

    def _borrow_packages(self):
        """Links to those beside torch, less the ones that the tests install."""
        borrowed = self.folder / "borrowed"
        borrowed.mkdir()
        for path in Path(torch.__file__).parents[1].iterdir():
            if not re.search(r"fastops|^uv\b|^nvidia_(cuda_nvcc|cuda_crt|cuda_cccl|nvvm)-", path.name):
                (borrowed / path.name).symlink_to(path)
        return borrowed

    def run(self, *command, status=0, **variables):
        return run(*command, status=status, cwd=self.folder, env=self.variables | variables)

    def pip_install(self, *requirements):
        self.run("python", "-m", "pip", "install", "--no-compile", *requirements)

    def installed(self):
        return {package.name for package in importlib.metadata.distributions(path=[str(self.site)])}

    def check_the_main_job(self):
        report = json.loads(self.run("python", "-c", MAIN_JOB))
        assert report["losses"][-1] < report["losses"][0] / 2
        assert report["rewrites"] == ["linear"]
        assert report["torch"][0] == torch.__version__ and Path(report["torch"][1]).samefile(torch.__file__)
        assert report["csrc"] == str(self.site.resolve() / "fastops" / "csrc")
        assert report["families"] == {family: sources.family_digest(family) for family in sources.families()}
        assert report["fusion"] == sources.digest(INCLUDE.iterdir(), [])
        findings = self.run("fastops", "doctor", status=1)
        assert "MISSING  GPU" in findings and f"ok       cache    {self.folder / 'cache'}" in findings
        return findings


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the working tree, as a repository of one commit."""
    copy = tmp_path_factory.mktemp("install") / "checkout"
    probe = [sys.executable, "-m", "pip", "download", "--retries=0", "--timeout=20", "-d", copy.parent, "setuptools"]
    if subprocess.run(probe, capture_output=True).returncode:
        skip_except_in_ci("pip reaches no package index")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    outside = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        run(*git, *arguments, cwd=copy, env=outside)
    return copy


@pytest.fixture(scope="module")
def archives(checkout):
    """The sdist, and a wheel that is made from it."""
    folder = checkout.with_name("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, checkout)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*-py3-none-any.whl"))


def test_a_wheel_with_the_nvcc_extra_builds_kernels_with_no_toolkit(archives, tmp_path):
    if not (torch.version.cuda or "").startswith("13."):
        pytest.skip("the extra is for CUDA 13")
    user = Environment(tmp_path)
    user.pip_install(f"{archives[1]}[nvcc]")
    assert user.installed() == {"fastops", "nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-cuda-cccl", "nvidia-nvvm"}
    toolkit = user.site.resolve() / "nvidia" / "cu13"
    assert f"CUDA 13.0 in {toolkit}\n" in user.check_the_main_job()

    # -H lists every header that is read, which shows that a toolkit on this machine lent none.
    library = user.run("fastops", "build", "--arch", "9.0", "rope", FASTOPS_NVCC_FLAGS="-Xcompiler=-H").strip()
    log = Path(library).with_name("build.log").read_text()
    headers = re.findall(r"^\.+ (\S*/(?:cuda\w*\.h|crt/\S+))$", log, re.MULTILINE)
    assert f"{toolkit}/bin/nvcc " in log and headers and all("/nvidia/cu13/" in header for header in headers)
    is_bound = "torch._C._dispatch_has_kernel_for_dispatch_key('fastops::rope', 'CUDA')"
    user.run("python", "-c", f"import torch, fastops; torch.ops.load_library({library!r}); assert {is_bound}")


def test_an_sdist(archives, tmp_path):
    user = Environment(tmp_path)
    user.pip_install(archives[0])
    assert user.installed() == {"fastops"}
    user.check_the_main_job()


def test_a_git_url(checkout, tmp_path):
    user = Environment(tmp_path)
    user.pip_install(f"git+{checkout.as_uri()}")
    assert user.installed() == {"fastops"}
    user.check_the_main_job()


def test_uv_installs_an_sdist(archives, tmp_path):
    user = Environment(tmp_path)
    user.pip_install("uv")
    # uv does not see borrowed packages, and would download torch.
    user.run("uv", "pip", "install", "--no-deps", "--python", tmp_path / "venv", archives[0])
    assert user.run("python", "-c", "import fastops; print(fastops.__file__)").startswith(str(user.site))
