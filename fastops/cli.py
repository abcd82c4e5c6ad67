"""The `fastops` command."""

import argparse
import sys
from collections.abc import Sequence

from fastops import toolchain
from fastops.toolchain import doctor, sources

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastops", description="Hand-written CUDA kernels for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say what was found, and how to mend what is missing")
    build = commands.add_parser("build", help="fill the build cache; needs no GPU")
    build.add_argument(
        "--arch",
        action="append",
        help="compute capability, such as 9.0; repeat it for a machine with unlike GPUs (default: this one's)",
    )
    build.add_argument(
        "families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(toolchain.families())} (default: all)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "doctor":
        return 0 if doctor.report() else 1
    try:
        families = arguments.families or toolchain.families()
        for family in families:
            sources.translation_units(family)  # A mistyped name should fail before any long build.
        for family in families:
            print(toolchain.build(family, arguments.arch))
    except (toolchain.BuildError, ValueError) as error:
        print(f"fastops: {error}", file=sys.stderr)
        return 1
    return 0
