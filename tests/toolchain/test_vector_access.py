"""What nvcc makes of `load_aligned` and `store_aligned`. A split access is right, and only slow."""

import re
import subprocess

import pytest

from fastops.toolchain.sources import CSRC
from fastops.toolchain.toolkit import find_toolkit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("unit", "kernels", "narrow_access"),
    [
        ("batch_norm/forward.cu", r"Walk.*OrderE2", r"st\.global\.[fub](32|64)"),
        ("attention/finish_backward.cu", r"finish_query_gradient", r"ld\.global\.f32|st\.global\.[fub](32|64)"),
    ],
)
def test_accesses_in_loops_stay_whole(nvcc, unit, kernels, narrow_access):
    flags = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", "-arch=sm_90", "-ptx", f"-I{CSRC}", "-o", "-"]
    ptx = subprocess.run([find_toolkit().nvcc, *flags, CSRC / unit], capture_output=True, text=True, check=True).stdout
    bodies = [body for body in ptx.split(".entry ")[1:] if re.match(rf"\w*{kernels}", body)]
    assert bodies and all("st.global.v" in body for body in bodies)
    assert not [body.split("(")[0] for body in bodies if re.search(narrow_access, body)]
