"""Races fastops against its peers on this GPU. Ratios above 1 mean that fastops is faster."""

import argparse
import importlib
import re
import sys
import traceback

import torch

from benchmarks.harness import add_arguments, require_gpu, run_race
from benchmarks.report import group_rows, save_results, table_row

SUITES = ("gemm", "mlp", "attention", "varlen", "memory_bound", "loss", "optimizers", "steps", "conv", "cnn")
SUITES += ("patched", "captured", "scaling", "fusion", "specialised", "host", "stock_ops", "any_model", "fine_tuning")
SUITES += ("moe", "float8", "porting")
OTHER_NAMES = {"ragged": "varlen"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add_arguments(parser)
    arguments = parser.parse_args()
    suites = [OTHER_NAMES.get(name, name) for name in arguments.suites]
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(sorted(unknown))}")
    require_gpu()

    arguments.out.mkdir(parents=True, exist_ok=True)  # A bad folder should fail before the races.
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    failed = []
    for suite in suites or SUITES:
        torch.manual_seed(0)
        results, profiles = [], [] if arguments.profile else None
        for race in importlib.import_module(f"benchmarks.{suite}").races():
            if not re.search(arguments.only, race.name):
                continue
            try:
                results.append(run_race(race, profiles))
                print(table_row(results[-1]), flush=True)
                save_results(arguments.out / f"{suite}.json", results, profiles)
            except Exception:
                traceback.print_exc()
                failed.append(race.name)
        print(*group_rows(results), sep="\n")
    if failed:
        sys.exit(f"benchmarks: these races failed: {'; '.join(failed)}")


main()
