"""Runs the tests, and builds every family, with the oldest and the newest versions that we claim.

Each gets an environment of its own under build/versions, with conda-forge's CUDA toolkit and compilers. That takes
micromamba, mamba or conda, about 20 GB of disk, and no GPU.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "versions"
# What comes from conda-forge, and what from PyPI. torch 2.10 is for CUDA 12 there, and the newest for CUDA 13.
ENVIRONMENTS = {
    "oldest": (["python=3.10", "cuda-nvcc=12.6", "cuda-cudart-dev=12.6"], ["torch==2.10.*", "transformers==5.17.*"]),
    "newest": (["python=3.13", "cuda-nvcc=13", "cuda-cudart-dev=13"], ["--upgrade"]),
}
SHOW_VERSIONS = """
import platform, sys, torch, transformers
from fastops.toolchain.toolkit import find_toolkit
toolkit = find_toolkit()
assert toolkit.home.is_relative_to(sys.prefix), toolkit
print(f"Python {platform.python_version()}, torch {torch.__version__}", end=", ")
print(f"transformers {transformers.__version__}, nvcc {toolkit.version}")
"""


def check(conda, name):
    """Returns a line for the summary, and whether all passed."""
    (from_conda, from_pypi), prefix = ENVIRONMENTS[name], FOLDER / name
    variables = {key: value for key, value in os.environ.items() if key not in ("CUDA_HOME", "CUDA_PATH", "PYTHONPATH")}
    variables["FASTOPS_CACHE"] = str(FOLDER / f"{name}-cache")  # The cache does not tell one toolkit from another.

    def run(*command, **options):
        return subprocess.run([conda, "run", "--prefix", prefix, *command], cwd=ROOT, env=variables, **options)

    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([conda, "create", "--yes", "--quiet", "--prefix", prefix, *channel, "uv", *from_conda], check=True)
    run("uv", "pip", "install", "--quiet", "--python", prefix, "--editable", ".[test]", *from_pypi, check=True)
    versions = run("python", "-c", SHOW_VERSIONS, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    steps = {
        "build": ["python", "-m", "fastops", "build", "--arch", "9.0"],
        # The tests of installing assume the system's compilers.
        "tests": [
            "python",
            "-m",
            "pytest",
            "-q",
            "-n",
            "auto",
            "--slow",
            "-m",
            "not cuda",
            "--ignore",
            "tests/toolchain/test_install.py",
        ],
    }
    passed = {step: run(*command).returncode == 0 for step, command in steps.items()}
    outcomes = ", ".join(f"{step} {'passed' if ok else 'FAILED'}" for step, ok in passed.items())
    return f"{name}: {versions}: {outcomes}", all(passed.values())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.versions", description=__doc__)
    parser.add_argument("--only", choices=ENVIRONMENTS)
    only = parser.parse_args().only
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        parser.error("none of micromamba, mamba and conda is on PATH")
    lines, outcomes = zip(*[check(conda, name) for name in ENVIRONMENTS if only in (None, name)], strict=True)
    print(*lines, sep="\n")
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main())
