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


# Compute capability: multiprocessors and KB of shared memory on each, and then the stages and blocks that suit them.
CARDS = {80: (108, 164, 2, 2), 86: (84, 100, 3, 1), 89: (142, 100, 3, 1), 100: (148, 228, 3, 2), 120: (170, 100, 3, 1)}


@pytest.mark.parametrize("capability", CARDS)
def test_the_gemm_s_ring_and_splits_suit_the_card(tmp_path, capability):
    """A weight gradient of six tiles is split so that its blocks nearly fill one wave of those that are resident."""
    multiprocessors, kilobytes, stages, blocks = CARDS[capability]
    code = f"""int main() {{
      Gpu gpu{{.capability = {capability}, .multiprocessors = {multiprocessors}}};
      gpu.shared_bytes = {kilobytes} * 1024;
      const Residency ring = gemm::sm80_residency(gpu);
      gemm::Problem p{{}};
      p.dtype = p.epilogue.dtype = DType::bf16, p.m = 256, p.n = 384, p.k = 1 << 18, p.batch[0] = p.batch[1] = 1;
      printf("%d %d %d %d", ring.stages, ring.blocks, ring.block_bytes, gemm::make_plan(gpu, p, Path::sm80).splits);
    }}"""
    without_kernels = ("-ffunction-sections", "-Wl,--gc-sections")
    compile_on_the_host("gemm/plan.cpp", f'#include "gemm/gemm.cpp"\n{code}', *without_kernels, "-o", tmp_path / "plan")
    output = subprocess.run([tmp_path / "plan"], env={}, capture_output=True, text=True, check=True).stdout
    *ring, block_bytes, splits = map(int, output.split())
    assert ring == [stages, blocks] and blocks * (block_bytes + 1024) <= kilobytes * 1024
    assert splits == blocks * multiprocessors // 6


def test_each_gpu_gets_an_image_of_its_own():
    flags = Recipe.for_architectures(sources.families()[0], ["7.5", "8.6", "9.0", "10.0", "12.0"]).device_flags
    images = [flag.split("code=")[-1] for flag in flags if flag.startswith("-gencode")]
    assert images == ["sm_75", "sm_86", "sm_90a", "sm_100", "sm_120"]
