"""Draws the README's chart: every whole step, from the results that `python -m benchmarks` wrote. Needs no GPU."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
RESULTS, CHART = ROOT / "benchmarks" / "results", ROOT / "docs" / "steps.svg"
OURS = "fastops"
# Each column's panels. For each suite of a panel: the names of the races that are whole steps.
COLUMNS = [
    {
        "Our own models": {"steps": r".* tokens(, captured)?", "cnn": r".* step, [\dx]+", "captured": r".*"},
        "fastops.patch": {
            "patched": r".*",
            "fine_tuning": r"(?!log-prob).*",
            "moe": r".* step, .*",
            "any_model": r".*",
        },
    },
    {
        'torch.compile(backend="fastops")': {"backend": r".*"},
        "fastops.patch(float8=True)": {"float8": r"(?!product).*"},
    },
]
NAMES = {"compile": "torch.compile", "bfloat16": "our bfloat16"}
NO_PEERS = {OURS, "rowwise"}
# The background is transparent, so each colour must stand out from both white and near black.
INK, WON, LOST = "#737c87", "#1f7ae0", "#e0591f"


class Step(NamedTuple):
    panel: str
    title: str
    setting: str
    peer: str  # the fastest
    speedup: float


def read_steps(folder: Path) -> list[Step]:
    steps = []
    for panel, suites in (item for column in COLUMNS for item in column.items()):
        for path in (path for suite in suites if (path := folder / f"{suite}.json").exists()):
            report = json.loads(path.read_text())
            setting = f"{report['card']}, torch {report['torch'].split('+')[0]}"
            for race in report["results"]:
                times = race["milliseconds"]
                peer = min(times.keys() - NO_PEERS, key=times.get, default=None)
                if peer and re.fullmatch(suites[path.stem], race["name"]):
                    steps.append(Step(panel, race["name"], setting, peer, round(times[peer] / times[OURS], 4)))
    return steps


def short_title(step: Step) -> str:
    """Without the batch's size and the peer, which the manual and the bar's label give."""
    return re.sub(r" step|, \d+(x\d+)+( tokens)?|, \w+ peers?", "", step.title)


def draw_column(axes: Any, panels: dict[str, list[Step]], rows: int, limits: tuple[float, float]) -> None:
    """Bars start at 1, so one that points left is a race that we lose."""
    row, beside_axes = 0.0, axes.get_yaxis_transform()
    for panel, steps in panels.items():
        axes.text(0, row, panel, transform=beside_axes, ha="right", va="center", color=INK, fontweight="bold")
        for place, step in enumerate(steps, 1):
            color = WON if step.speedup >= 1 else LOST
            axes.barh(row + place, step.speedup - 1, left=1, height=0.72, color=color)
            axes.text(0, row + place, short_title(step), transform=beside_axes, ha="right", va="center", color=INK)
            label = f" {step.speedup:.2f}\N{MULTIPLICATION SIGN} {NAMES.get(step.peer, step.peer)}"
            axes.text(max(step.speedup, 1) + 0.01, row + place, label, va="center", color=color)
        axes.vlines(1, row + 0.5, row + len(steps) + 0.5, color=INK, linewidth=0.8)
        row += len(steps) + 1.5
    axes.set(xlim=limits, ylim=(rows - 1, -0.5))
    axes.set_axis_off()


def draw(steps: list[Step], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    columns = [
        {panel: found for panel in column if (found := [step for step in steps if step.panel == panel])}
        for column in COLUMNS
    ]
    rows = max(sum(len(found) + 1.5 for found in panels.values()) for panels in columns)
    speedups = [1, *(step.speedup for step in steps)]
    limits = (min(speedups) - 0.05, max(speedups) + 0.5)  # The rest is room for the labels.
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure = Figure(figsize=(10, 0.6 + 0.19 * rows), layout="constrained")
        for axes, panels in zip(figure.subplots(1, len(columns)), columns, strict=True):
            draw_column(axes, panels, rows, limits)
        settings = "; ".join(dict.fromkeys(step.setting for step in steps))
        caption = "Whole training steps: the time of the fastest peer in each race, over ours. Longer is better."
        figure.supxlabel(f"{caption}\n{settings}.", color=INK, size=9)
        # The figures travel in the file, which lets a test see that it is stale.
        figure.savefig(path, format="svg", transparent=True, metadata={"Description": json.dumps(steps), "Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="a folder of SUITE.json (default: the committed)")
    parser.add_argument("--out", type=Path, default=CHART, help="the SVG file (default: the README's)")
    arguments = parser.parse_args()
    arguments.results, arguments.out = (Path(os.path.expanduser(path)) for path in (arguments.results, arguments.out))
    if not (steps := read_steps(arguments.results)):
        sys.exit(f"benchmark: {arguments.results} has no results. Run: python -m benchmarks steps patched")
    try:
        draw(steps, arguments.out)
    except ModuleNotFoundError as error:
        sys.exit(f'benchmark: {error}. Run: pip install -e ".[plot]"')
    print(f"Drew {len(steps)} steps in {arguments.out}")


if __name__ == "__main__":
    main()
