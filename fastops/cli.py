"""The `fastops` command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from fastops import monitor, toolchain
from fastops.toolchain import doctor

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
    dashboard = commands.add_parser("dashboard", help="serve a live page from run logs")
    dashboard.add_argument(
        "folders", nargs="+", type=Path, metavar="RUN_DIR", help="a run's folder, or a folder of runs"
    )
    dashboard.add_argument("--port", type=int, default=5006, help="0 takes a free one (default: %(default)s)")
    dashboard.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    dashboard.add_argument(
        "--origin",
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="another address at which browsers reach the page, such as a tunnel's; may be repeated",
    )
    return parser


def _serve_dashboard(arguments: argparse.Namespace) -> int:
    if missing := [name for name in ("bokeh", "msgspec") if importlib.util.find_spec(name) is None]:
        print(f"fastops: the dashboard needs a package: pip install {' '.join(missing)}", file=sys.stderr)
        return 1
    from fastops.monitor.dashboard.server import serve

    try:
        serve(arguments.folders, arguments.host, arguments.port, arguments.origin)
    except monitor.RunError as error:
        print(f"fastops: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        pass
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "doctor":
        return 0 if doctor.report() else 1
    if arguments.command == "dashboard":
        return _serve_dashboard(arguments)
    try:
        families = arguments.families or toolchain.families()
        recipes = [toolchain.Recipe.for_architectures(family, arguments.arch) for family in families]
        print(*toolchain.build_all(recipes), sep="\n")
    except (toolchain.BuildError, ValueError) as error:
        print(f"fastops: {error}", file=sys.stderr)
        return 1
    return 0
