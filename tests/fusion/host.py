"""Compiles generated kernels with g++, and runs their threads one after another, on CPU tensors."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from fastops.fusion.compiler import INCLUDE
from fastops.fusion.source import KERNEL_NAME

_RUNNER = f"""
extern "C" int run(const char* packed, int size, unsigned first_block, unsigned last_block) {{
  if (size != sizeof(Arguments)) return 1;
  Arguments args;
  memcpy(&args, packed, size);
  for (blockIdx.x = first_block; blockIdx.x <= last_block; ++blockIdx.x) {{
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {KERNEL_NAME}(args);
  }}
  return 0;
}}
"""
# A misaligned access, which x86 forgives and a GPU does not, traps.
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fwrapv", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


@functools.cache
def _library(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        includes = [f"-I{Path(__file__).with_name('include')}", f"-I{INCLUDE}"]
        command = ["gcc", *_FLAGS, *includes, "-fno-exceptions", "-xc++", "-", "-o", path, "-lm"]
        subprocess.run(command, input=source + _RUNNER, text=True, check=True)
        return ctypes.CDLL(str(path))


def launch(source, blocks, arguments, first_block=0):
    assert blocks > 0, "a GPU refuses an empty grid"
    assert _library(source).run(arguments, len(arguments), first_block, blocks - 1) == 0, "the arguments are mispacked"
