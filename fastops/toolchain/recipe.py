"""What determines a library's bytes, and so its place in the cache."""

import hashlib
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from fastops.toolchain import sources
from fastops.toolchain.cache import cache_root
from fastops.toolchain.errors import BuildError
from fastops.toolchain.toolkit import torch_cuda_major

_OLDEST_CAPABILITY = 75
# Bindings use only the stable ABI of torch 2.10, so a library outlives upgrades of torch and Python.
STABLE_ABI_FLAG = "-DTORCH_TARGET_VERSION=0x020a000000000000"
_HOST_FLAGS = ("-std=c++20", "-O2", "-fvisibility=hidden", "-DUSE_CUDA", STABLE_ABI_FLAG)
_DEVICE_FLAGS = (
    "-std=c++20",
    "-O3",
    "--expt-relaxed-constexpr",
    "-Xptxas=-v",
    "-Xcompiler=-fvisibility=hidden",
    "-Xfatbin=-compress-all",
)


def parse_capability(text: str) -> int:
    """Reads '9.0', '90' or 'sm_90a' as 90."""
    match = re.fullmatch(r"(?:sm_)?(\d{1,2})\.?(\d)a?", text.strip())
    if not match or int(match[1] + match[2]) < _OLDEST_CAPABILITY:
        raise ValueError(f"architecture {text!r} is not supported; expected 7.5 or later, written as in 9.0")
    return int(match[1] + match[2])


def visible_capabilities() -> tuple[int, ...]:
    found = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    supported = sorted(10 * major + minor for major, minor in found if 10 * major + minor >= _OLDEST_CAPABILITY)
    if not supported:
        raise BuildError(
            "no GPU of compute capability 7.5 or later is visible. "
            "To build for another machine, name its architecture: fastops build --arch 9.0"
        )
    return tuple(supported)


@dataclass(frozen=True)
class Recipe:
    family: str
    capabilities: tuple[int, ...]

    @classmethod
    def for_architectures(cls, family: str, architectures: Iterable[str] | None) -> "Recipe":
        if architectures is None:
            return cls(family, visible_capabilities())
        return cls(family, tuple(sorted({parse_capability(text) for text in architectures})))

    @property
    def targets(self) -> list[str]:
        # Only the 'a' variant of Hopper has wgmma.
        return ["90a" if capability == 90 else str(capability) for capability in self.capabilities]

    @property
    def host_flags(self) -> list[str]:
        return list(_HOST_FLAGS)

    @property
    def device_flags(self) -> list[str]:
        codes = [f"-gencode=arch=compute_{target},code=sm_{target}" for target in self.targets]
        return [*_DEVICE_FLAGS, *codes, *os.environ.get("FASTOPS_NVCC_FLAGS", "").split()]

    @property
    def entry(self) -> Path:
        """Depends on no path and no version of torch or Python, so a cache can move between like machines."""
        parts = [sources.family_digest(self.family), platform.machine(), *self.host_flags, *self.device_flags]
        key = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
        return cache_root() / f"{self.family}-sm{'+'.join(self.targets)}-cu{torch_cuda_major()}-{key}"
