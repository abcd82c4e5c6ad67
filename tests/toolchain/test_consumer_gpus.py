"""No consumer card has run the kernels, so the compiler checks that they would launch on one."""

import subprocess

import pytest

from fastops.toolchain import Recipe, sources
from fastops.toolchain.toolkit import find_host_compiler
from tests import emulator

pytestmark = pytest.mark.slow

# The most dynamic shared memory of any instantiation, and what the path's smallest GPU gives a block.
# The other kernels of these paths assert their size where they are launched.
BUDGETS = {
    "gemm/sm80.cuh": ("larger(gemm::Sm80<bf16>::kSharedBytes, gemm::Sm80<float>::kSharedBytes)", 99),
    "conv/sm80.cu": ("conv::Gather<float, conv::MmaProduct, 128>::kSharedBytes", 99),
    "conv/simt.cu": ("conv::Gather<double, conv::FmaProduct, 64>::kSharedBytes", 64),
    "attention/decode.cu": (
        "std::max({sizeof(attention::DecodeShared<bf16, 64>), sizeof(attention::DecodeShared<bf16, 128>),"
        " sizeof(attention::DecodeShared<bf16, 256>)})",
        99,
    ),
    "common/row.cuh": ("kMaxStagedBytes + sizeof(TeamScratch<double>)", 64),
}


def compile_on_the_host(header, code, *options):
    if reason := emulator.why_unavailable():
        pytest.skip(reason)
    result = subprocess.run(
        [
            find_host_compiler(),
            *emulator.FLAGS,
            *(f"-I{root}" for root in emulator.INCLUDE_ROOTS),
            *options,
            "-xc++",
            "-",
        ],
        input=f'#include <algorithm>\n#include <cstdio>\n#include "{header}"\nusing namespace fastops;\n{code}',
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("header", BUDGETS)
def test_shared_memory_fits_the_smallest_gpu_of_the_path(header):
    size, kibibytes = BUDGETS[header]
    compile_on_the_host(header, f"static_assert({size} <= {kibibytes} * 1024);", "-fsyntax-only")


def test_only_hopper_takes_the_hopper_path(tmp_path):
    code = (
        'int main() { for (int c : {75, 80, 86, 89, 90, 100, 120}) printf("%d", int(best_path({.capability = c}))); }'
    )
    compile_on_the_host("common/gpu.h", code, "-o", tmp_path / "paths")
    places = subprocess.run([tmp_path / "paths"], env={}, capture_output=True, text=True, check=True).stdout
    paths = [("simt", "sm80", "sm90")[int(place)] for place in places]
    assert paths == ["simt", "sm80", "sm80", "sm80", "sm90", "sm80", "sm80"]


def test_each_gpu_gets_an_image_of_its_own():
    flags = Recipe.for_architectures(sources.families()[0], ["7.5", "8.6", "9.0", "10.0", "12.0"]).device_flags
    images = [flag.split("code=")[-1] for flag in flags if flag.startswith("-gencode")]
    assert images == ["sm_75", "sm_86", "sm_90a", "sm_100", "sm_120"]
