"""The sanitizer's workload reaches every kernel."""

import re

import pytest
import torch

from fastops.toolchain.sources import CSRC
from tests.sanitize.workload import calls


def kernels_in_the_sources():
    text = "".join(path.read_text() for path in CSRC.rglob("*.cu*"))
    return set(re.findall(r"__global__\s+void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)\(", text)), text


def test_each_kernel_is_found_by_its_name():
    names, text = kernels_in_the_sources()
    assert all(name.endswith("_kernel") for name in names)
    assert len(re.findall(rf"__global__[^;{{]*?\b(?:{'|'.join(names)})\(", text)) == text.count("__global__")


def test_every_kernel_is_launched(gpu):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has every path")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls():
            call("cuda")
        torch.cuda.synchronize()
    names = {event.name() for event in profile.profiler.kineto_results.events()}
    launched = set(re.findall(r"\w+_kernel\b", " ".join(names)))
    missing = kernels_in_the_sources()[0] - launched
    assert not missing, sorted(missing)
