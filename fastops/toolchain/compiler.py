"""Runs one build in a child process, and explains a failure."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from fastops.toolchain import sources
from fastops.toolchain.errors import BuildError
from fastops.toolchain.recipe import Recipe
from fastops.toolchain.toolkit import find_host_compiler, find_ninja, find_toolkit, torch_cuda_major

# cpp_extension.load also loads what it builds, and reads the toolkit's place once, at import. A child keeps
# both out of the caller's process.
_CHILD = """
import json, sys
from torch.utils.cpp_extension import load
load(**json.load(sys.stdin), is_python_module=False, with_cuda=True, verbose=True)
"""
_MEMORY_PER_JOB = 2 << 30
# In order of precedence: a dying compiler leaves further errors behind it.
_CAUSES = (
    r"^.*(?:Killed|died due to signal|terminated program|No space left on device).*$",
    r"^.*(?:fatal error|fatal +:|error(?: #[\w-]+)? *:|cannot find -l).*$",
    r"^\w*Error: .*$",
)


def compile_library(recipe: Recipe, scratch: Path, log: Path) -> Path:
    toolkit = find_toolkit()
    environment = {
        **os.environ,
        "CUDA_HOME": str(toolkit.home),
        "CXX": str(find_host_compiler()),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(find_ninja().parent)]),
        "MAX_JOBS": os.environ.get("MAX_JOBS", str(_affordable_jobs())),
    }
    arguments = {
        "name": "fastops_" + recipe.family,
        "sources": [str(unit) for unit in sources.translation_units(recipe.family)],
        "extra_include_paths": [str(sources.CSRC)],
        "extra_cflags": recipe.host_flags,
        "extra_cuda_cflags": recipe.device_flags,
        "extra_ldflags": ["-L.", "-s"],
        "build_directory": str(scratch),
    }
    # NVIDIA's wheels ship only the versioned name of the runtime, which -lcudart does not find.
    for runtime in toolkit.home.glob(f"lib/libcudart.so.{torch_cuda_major()}"):
        (scratch / "libcudart.so").symlink_to(runtime)

    with log.open("w") as output:
        status = subprocess.run(
            [sys.executable, "-c", _CHILD],
            input=json.dumps(arguments),
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
            text=True,
        ).returncode
    if status != 0:
        cause = explain(log.read_text(errors="replace"), status)
        raise BuildError(f"{cause}\nThe {recipe.family} kernels were not built. Full log: {log}")
    return scratch / f"fastops_{recipe.family}.so"


def explain(log: str, status: int) -> str:
    """The line of a failed build's log that most likely names the cause."""
    if status < 0:
        return f"the build was killed by signal {-status}. If memory ran out, set MAX_JOBS=1."
    for pattern in _CAUSES:
        if match := re.search(pattern, log, re.MULTILINE):
            killed = re.search("Killed|signal", match[0])
            return match[0].strip() + (". If memory ran out, set MAX_JOBS=1." if killed else "")
    return f"the build ended with status {status}"


def _affordable_jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _MEMORY_PER_JOB))
