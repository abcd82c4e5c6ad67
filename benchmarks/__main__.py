"""Races fastops against its peers on this GPU. Ratios above 1 mean that fastops is faster."""

import argparse
import dataclasses
import importlib
import re
from pathlib import Path

import torch

from benchmarks.harness import group_rows, require_gpu, run_race, save_report, table_row

SUITES = ("gemm", "mlp", "attention", "varlen", "memory_bound", "loss", "optimizers", "steps", "conv", "cnn")
SUITES += ("patched", "captured", "scaling", "fusion", "specialised", "host", "stock_ops", "any_model")
SUITES += ("backend",)
OTHER_NAMES = {"ragged": "varlen"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", default="", metavar="PATTERN", help="run only the races whose name matches")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for SUITE.json")
    arguments = parser.parse_args()
    suites = [OTHER_NAMES.get(name, name) for name in arguments.suites]
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(sorted(unknown))}")
    require_gpu()

    arguments.out.mkdir(parents=True, exist_ok=True)  # A bad folder should fail before the races.
    setting = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(f"{setting['card']}, torch {setting['torch']}")
    for suite in suites or SUITES:
        torch.manual_seed(0)
        results = []
        for race in importlib.import_module(f"benchmarks.{suite}").races():
            if re.search(arguments.only, race.name):
                results.append(run_race(race))
                print(table_row(results[-1]), flush=True)
        if not results:
            continue  # The suite's last report stands.
        print(*group_rows(results), sep="\n")
        report = {**setting, "results": [dataclasses.asdict(result) for result in results]}
        save_report(arguments.out / f"{suite}.json", report)


main()
