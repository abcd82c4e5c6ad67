"""Builds every family for Hopper and Ampere, and fails on what makes a kernel slow without making it wrong.

ptxas reports both a register spill and a serialised wgmma as mere information.
"""

import argparse
import re
import subprocess
import sys

from fastops import toolchain
from fastops.toolchain.cache import LOG

TUNED = ("9.0", "8.0")
OTHERS = ("7.5", "8.6", "8.9", "10.0", "12.0")


def problems_in(log):
    log = subprocess.run(["c++filt"], input=log, capture_output=True, text=True, check=True).stdout
    spills = re.findall(r"Function properties for (.*)\n.* ([1-9]\d*) bytes spill stores", log)
    # Float64 kernels serve gradcheck, and are not tuned.
    problems = [f"{size} bytes spilled in {kernel}" for kernel, size in spills if "<double" not in kernel]
    return problems + re.findall(r"Potential Performance Loss: (.*)", log)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.kernel_report", description=__doc__)
    parser.add_argument("--all-architectures", action="store_true", help=f"also compile for {', '.join(OTHERS)}")
    arguments, problems = parser.parse_args(argv), []
    for architecture in TUNED + OTHERS * arguments.all_architectures:
        recipes = [toolchain.Recipe.for_architectures(family, [architecture]) for family in toolchain.families()]
        try:
            libraries = toolchain.build_all(recipes)
        except toolchain.BuildError as error:
            problems.append(f"{architecture}: {error}")
            continue
        print(f"Every family compiles for {architecture}.", flush=True)
        for library in libraries if architecture in TUNED else []:
            log = library.with_name(LOG).read_text()
            assert "bytes spill stores" in log, f"the log of {library.parent.name} has no report from ptxas"
            problems += [f"{architecture}: {problem}" for problem in problems_in(log)]
    print("\n".join(problems) or "No spill in a tuned kernel, and no serialised wgmma.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
