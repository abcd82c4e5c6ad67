"""How many compilers run at once, and which start first."""

import math
import os
from pathlib import Path

from fastops.toolchain.errors import BuildError

_MEMORY_PER_JOB = 2 << 30
_CGROUP = Path("/sys/fs/cgroup")
# A long unit that starts late leaves the other cores idle. Neither a file's size nor its headers' predicts its time,
# so this order comes from the times in the build logs.
LONGEST_FIRST = (
    "elementwise/activation.cu",
    "norm/*.cu",
    "gemm/units/sm90_*.cu",
    "units/*.cu",
    "elementwise/*.cu",
    "attention/simt.cu",
    "linear_loss/*.cu",
    "loss/*.cu",
    "*.cu",
)


def rank(unit: Path) -> int:
    """Lower for a unit that takes longer."""
    return next((place for place, pattern in enumerate(LONGEST_FIRST) if unit.match(pattern)), len(LONGEST_FIRST))


def limit() -> int:
    """MAX_JOBS, or else what the cores and the memory afford, within a container's share of them."""
    if chosen := os.environ.get("MAX_JOBS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise BuildError(f"MAX_JOBS is {chosen!r}; expected a positive integer")
        return int(chosen)
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memory += _numbers("memory.max", "memory/memory.limit_in_bytes")
    cores = len(os.sched_getaffinity(0))
    quota = _numbers("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2:  # Without a quota, there is only a period.
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(1, min(cores, min(memory) // _MEMORY_PER_JOB))


def _numbers(*names: str) -> list[int]:
    """Those in the control group's files, of either version. 'max' and -1 mean that there is no limit."""
    files = [_CGROUP / name for name in names if os.access(_CGROUP / name, os.R_OK)]
    return [int(word) for file in files for word in file.read_text().split() if word.isdecimal()]
