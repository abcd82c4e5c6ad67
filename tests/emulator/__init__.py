"""Compiles the real kernels and bindings with the host compiler, and registers them for CPU tensors.

include/ shadows the CUDA runtime and the inline PTX. Loading is for the rest of the process.
"""

import ctypes
import hashlib
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fastops.toolchain import BuildError, cache, sources
from fastops.toolchain.recipe import STABLE_ABI_FLAG
from fastops.toolchain.toolkit import find_host_compiler

HERE = Path(__file__).parent
INCLUDE_ROOTS = [HERE / "include", sources.CSRC]
TORCH = Path(torch.__file__).parent
FLAGS = [
    *("-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-mavx2", "-mf16c", "-fno-strict-aliasing"),
    *("-DNDEBUG", STABLE_ABI_FLAG, "-Wno-psabi"),
]

_libraries = []


def why_unavailable():
    if platform.machine() != "x86_64" or not {"avx2", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split()):
        return "the emulator needs x86-64 with AVX2"
    try:
        find_host_compiler()
    except BuildError as error:
        return str(error)
    return None


def _run_compiler(*arguments):
    result = subprocess.run([find_host_compiler(), *arguments], capture_output=True, text=True)
    if result.returncode:
        raise BuildError(result.stderr)


def build(name, units):
    units = [*units, HERE / "scheduler.cpp"]
    runtime = HERE / "include" / "cuda_runtime.h"
    key = hashlib.sha256(" ".join([sources.digest([*units, runtime], INCLUDE_ROOTS), *FLAGS]).encode()).hexdigest()

    def make(scratch, _log):
        includes = [f"-I{root}" for root in (*INCLUDE_ROOTS, TORCH / "include")]

        def compile_unit(unit):
            output = scratch / (unit.name + ".o")
            _run_compiler(*FLAGS, *includes, "-x", "c++", "-c", unit, "-o", output)
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_unit, units))
        # Or else <iostream> asks for the compiler's own libstdc++, which may be newer than the one that is loaded.
        _run_compiler(
            "-shared", "-Wl,--gc-sections", *objects, f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-o", scratch / "emulated.so"
        )
        return scratch / "emulated.so"

    return cache.get_or_make(cache.cache_root() / "emulator" / f"{name}-{key[:16]}", make)


def build_all():
    return [build(family, sources.translation_units(family)) for family in sources.families()]


def load():
    if not _libraries:
        _libraries.extend(ctypes.CDLL(str(path)) for path in build_all())


def launches():
    """How many kernels have run so far."""
    return sum(library.emulator_launches() for library in _libraries)


def is_loaded():
    return bool(_libraries)
