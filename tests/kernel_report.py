"""Builds every family for Hopper and Ampere, and fails on what makes a kernel slow without making it wrong.

ptxas reports both a register spill and a serialised wgmma as mere information.
"""

import re
import subprocess
import sys

from fastops import toolchain
from fastops.toolchain.cache import LOG

ARCHITECTURES = ("9.0", "8.0")


def problems_in(log):
    log = subprocess.run(["c++filt"], input=log, capture_output=True, text=True, check=True).stdout
    spills = re.findall(r"Function properties for (.*)\n.* ([1-9]\d*) bytes spill stores", log)
    # Float64 kernels serve gradcheck, and are not tuned.
    problems = [f"{size} bytes spilled in {kernel}" for kernel, size in spills if "<double" not in kernel]
    return problems + re.findall(r"Potential Performance Loss: (.*)", log)


def main():
    problems = []
    for architecture in ARCHITECTURES:
        for family in toolchain.families():
            log = toolchain.build(family, [architecture]).with_name(LOG).read_text()
            assert "bytes spill stores" in log, f"the log of {family} has no report from ptxas"
            problems += [f"{architecture}: {problem}" for problem in problems_in(log)]
    print("\n".join(problems) or "No spill in a tuned kernel, and no serialised wgmma.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
