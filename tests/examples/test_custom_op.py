import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from examples.custom_op import snake
from fastops.toolchain import BuildError
from fastops.toolchain.toolkit import find_ninja, find_toolkit
from tests import emulator
from tests.missing import skip_except_in_ci

pytestmark = pytest.mark.slow
FOLDER = Path(snake.__file__).parent


def run_python(tmp_path, *arguments, **settings):
    try:
        toolkit = find_toolkit()
        tools = {
            "CUDA_HOME": str(toolkit.home),
            "PYTORCH_NVCC": str(toolkit.nvcc),
            "PATH": f"{os.environ['PATH']}:{find_ninja().parent}",
        }
    except BuildError as error:
        skip_except_in_ci(str(error))
    environment = {**os.environ, **tools, **settings, "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=FOLDER.parents[1], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.cpu
def test_it_builds_and_registers_its_kernels(tmp_path):
    program = """
import torch
from examples.custom_op import snake
snake.build()
for name in ("snake", "snake_backward"):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"my_ops::{name}", "CUDA")
"""
    run_python(tmp_path, "-c", program, TORCH_CUDA_ARCH_LIST="8.0")


@pytest.mark.parametrize("kernels", [pytest.param("emulator", marks=pytest.mark.emulator)], indirect=True)
def test_its_checks_pass_on_the_emulator(kernels, tmp_path):
    for name in ("snake.h", "snake.cu", "binding.cpp"):
        (tmp_path / name).write_text((FOLDER / name).read_text().replace("(my_ops, CUDA,", "(my_ops, CPU,"))
    ctypes.CDLL(str(emulator.build("custom_op", sorted(tmp_path.iterdir()))))
    snake.check("cpu")


def test_it_runs_from_start_to_end(gpu, tmp_path):
    assert "TB/s" in run_python(tmp_path, "-m", "examples.custom_op.snake")
