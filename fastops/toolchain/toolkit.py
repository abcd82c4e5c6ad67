"""Finds the tools of a build. Each failure says where we looked and how to mend it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fastops.toolchain.errors import BuildError

_USUAL_HOME = Path("/usr/local/cuda")
_MAJOR_OF_THE_EXTRA = 13
_OLDEST_RELEASE = (12, 5)  # the first with cudaGetDriverEntryPointByVersion
_FIRST_RELEASE_FOR = {100: (12, 8), 101: (12, 8), 120: (12, 8), 103: (12, 9), 121: (12, 9), 110: (13, 0)}


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    nvcc: Path  # conda-forge's lies outside its home, where a link to it cannot find the rest of the compiler

    def flaw(self, capabilities: Sequence[int]) -> str | None:
        """Why it cannot build our kernels for these GPUs."""
        release = tuple(map(int, self.version.split(".")))
        if release < _OLDEST_RELEASE:
            return "too old, since the kernels need {}.{} or later".format(*_OLDEST_RELEASE)
        for capability in capabilities:
            if release < (first := _FIRST_RELEASE_FOR.get(capability, release)):
                return "too old, since sm_{} needs {}.{} or later".format(capability, *first)
            if capability > max(_FIRST_RELEASE_FOR) and f"sm_{capability}" not in _output(self.nvcc, "--list-gpu-code"):
                return f"too old for sm_{capability}"
        return None


def torch_cuda_major() -> int:
    if torch.version.cuda is None:
        raise BuildError(
            f"torch {torch.__version__} was built without CUDA, and the kernels link against it. "
            "Install a CUDA build of torch: https://pytorch.org/get-started/locally/"
        )
    return int(torch.version.cuda.split(".")[0])


def find_toolkit(capabilities: Sequence[int] = ()) -> Toolkit:
    """The first CUDA toolkit whose major version is torch's, and that can build for these GPUs."""
    major = torch_cuda_major()
    findings = []
    for place, nvcc in _candidates(major):
        if not (toolkit := _inspect(nvcc) if nvcc else None):
            findings.append(f"{place}: no nvcc")
        elif not toolkit.version.startswith(f"{major}."):
            findings.append(f"{place}: CUDA {toolkit.version}")
        elif flaw := toolkit.flaw(capabilities):
            findings.append(f"{place}: CUDA {toolkit.version}, which is {flaw}")
        else:
            return toolkit
    extra = ', or run pip install ".[nvcc]" in the checkout of fastops' if major == _MAJOR_OF_THE_EXTRA else ""
    raise BuildError(
        f"no nvcc for CUDA {major} was found that will do, and torch was built with CUDA {torch.version.cuda}. "
        f"Looked in {'; '.join(findings)}. Install a CUDA {major} toolkit and set CUDA_HOME to it{extra}."
    )


def find_runtime(toolkit: Toolkit) -> Path:
    """The folder of the runtime's include/ and lib/.

    The nvcc from PyPI uses torch's, which lies elsewhere if a venv takes torch from the system's packages.
    """
    from_pip = _from_pip(torch_cuda_major())
    homes = [toolkit.home, *from_pip] if toolkit.home in from_pip else []
    return next((home for home in homes if (home / "include" / "cuda_runtime.h").is_file()), toolkit.home)


def _from_pip(major: int) -> list[Path]:
    return [Path(folder, "nvidia", f"cu{major}").resolve() for folder in sys.path]


def _candidates(major: int) -> Iterator[tuple[str, Path | None]]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        home = os.environ.get(variable)
        yield f"{variable} ({home or 'unset'})", Path(home, "bin", "nvcc") if home else None
    on_path = shutil.which("nvcc")
    yield "PATH", Path(on_path) if on_path else None
    from_pip = (home / "bin" / "nvcc" for home in _from_pip(major))
    yield "Python's packages", next((nvcc for nvcc in from_pip if nvcc.is_file()), None)
    yield str(_USUAL_HOME), _USUAL_HOME / "bin" / "nvcc"


def _inspect(nvcc: Path) -> Toolkit | None:
    try:
        banner = _output(nvcc, "--version")
        # nvcc may be a wrapper script, far from its toolkit. A dry run prints the real place.
        dry_run = _output(nvcc.resolve(), "--dryrun", "-x", "cu", "-E", os.devnull)
    except OSError:
        return None
    version = re.search(r"release (\d+\.\d+)", banner)
    places = {name: Path(place).resolve() for name, place in re.findall(r"^#\$ (TOP|_HERE_)=(.+)$", dry_run, re.M)}
    home = places.get("TOP", nvcc.resolve().parent.parent)
    return Toolkit(home, version[1], places.get("_HERE_", home / "bin") / "nvcc") if version else None


def _output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def find_host_compiler() -> Path:
    name = os.environ.get("CXX", "c++")
    if found := shutil.which(name):
        return Path(found)
    raise BuildError(f"the C++ compiler {name!r} was not found. Install g++ 11 or later, or set CXX.")


def find_ninja() -> Path:
    # An environment that was not activated has its programs beside its Python, but not on PATH.
    if found := shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent):
        return Path(found)
    raise BuildError("ninja was not found. Run: pip install ninja")
