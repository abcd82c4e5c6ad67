"""Asks torch.utils.cpp_extension for the commands that build a library, without running them.

Left to itself, it runs one ninja for each library, and those share neither a bound on jobs nor an order.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fastops.toolchain import sources
from fastops.toolchain.recipe import Recipe
from fastops.toolchain.toolkit import find_host_compiler, find_ninja, find_runtime, find_toolkit, torch_cuda_major

# cpp_extension reads the toolkit's place once, at import, so it runs in a child. There, ninja does nothing: `load`
# writes build.ninja, and then finds no library to load.
_CHILD = """
import json, os, sys
from torch.utils.cpp_extension import load
for arguments in json.load(sys.stdin):
    try:
        load(**arguments, is_python_module=False, with_cuda=True)
    except OSError:
        if not os.path.exists(arguments["build_directory"] + "/build.ninja"):
            raise
os._exit(0)
"""


@dataclass(frozen=True)
class Commands:
    """Lines for a shell in the library's scratch folder."""

    units: dict[Path, str]
    link: str
    library: Path


def commands_for(scratches: Mapping[Recipe, Path]) -> dict[Recipe, Commands]:
    """Raises CalledProcessError, with the output, if torch or ninja fails."""
    toolkit = find_toolkit([capability for recipe in scratches for capability in recipe.capabilities])
    ninja = find_ninja()
    idle_ninja = next(iter(scratches.values())) / "bin" / "ninja"
    environment = {
        "PYTORCH_NVCC": shlex.quote(str(toolkit.nvcc)),  # A user's own, such as one through ccache, comes first.
        **os.environ,
        "CUDA_HOME": str(toolkit.home),
        "CXX": str(find_host_compiler()),
        "PATH": os.pathsep.join([str(idle_ninja.parent), os.environ.get("PATH", os.defpath)]),
    }
    idle_ninja.parent.mkdir()
    idle_ninja.write_text("#!/bin/sh\n")
    idle_ninja.chmod(0o755)
    runtime = find_runtime(toolkit)
    # NVIDIA's wheels ship only the versioned name of the runtime, which -lcudart does not find.
    for library in runtime.glob(f"lib/libcudart.so.{torch_cuda_major()}"):
        for scratch in scratches.values():
            (scratch / "libcudart.so").symlink_to(library)

    includes = [sources.CSRC] if runtime == toolkit.home else [sources.CSRC, runtime / "include"]
    arguments = json.dumps([_arguments(recipe, scratch, includes) for recipe, scratch in scratches.items()])
    subprocess.run(
        [sys.executable, "-c", _CHILD], input=arguments, env=environment, capture_output=True, text=True, check=True
    )
    return {recipe: _read(ninja, scratch) for recipe, scratch in scratches.items()}


def _arguments(recipe: Recipe, scratch: Path, includes: list[Path]) -> dict[str, object]:
    return {
        "name": "fastops_" + recipe.family,
        "sources": [str(unit) for unit in sources.translation_units(recipe.family)],
        "extra_include_paths": [str(folder) for folder in includes],
        "extra_cflags": recipe.host_flags,
        "extra_cuda_cflags": recipe.device_flags,
        "extra_ldflags": ["-L.", "-s"],
        "build_directory": str(scratch),
    }


def _read(ninja: Path, scratch: Path) -> Commands:
    listing = subprocess.run([ninja, "-t", "compdb"], cwd=scratch, capture_output=True, text=True, check=True).stdout
    steps = json.loads(listing)
    (link,) = [step for step in steps if step["output"].endswith(".so")]
    units = {Path(step["file"]): step["command"] for step in steps if step is not link}
    return Commands(units, link["command"], scratch / link["output"])
