"""Draws the README's chart: whole training steps, from the results that `python -m benchmarks` wrote. Needs no GPU."""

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
# For each suite: which of its races are whole steps, in their default mode, and how their titles start.
SUITES = {
    "steps": (r".* tokens", ""),
    "cnn": (r".* step, [\dx]+", ""),
    "patched": (r".*", "patched "),
    "captured": (r".*", ""),
}
NAMES = {"compile": "torch.compile", "liger": "Liger"}
COLUMNS = 3
# The background is transparent, so each colour must stand out from both white and near black.
INK, OUR_BAR, PEER_BAR = "#737c87", "#1f7ae0", "#98a1ab"


class Step(NamedTuple):
    title: str
    setting: str
    milliseconds: dict[str, float]


def read_steps(folder: Path) -> list[Step]:
    steps = []
    for suite, (pattern, prefix) in SUITES.items():
        if (path := folder / f"{suite}.json").exists():
            report = json.loads(path.read_text())
            setting = f"{report['card']}, torch {report['torch'].split('+')[0]}"
            races = [race for race in report["results"] if re.fullmatch(pattern, race["name"])]
            steps += [Step(prefix + race["name"], setting, race["milliseconds"]) for race in races]
    return steps


def draw_step(axes: Any, step: Step) -> None:
    """Every bar starts at zero, so lengths compare within a panel."""
    ours = step.milliseconds[OURS]
    order = sorted(step.milliseconds, key=lambda who: (who != OURS, step.milliseconds[who]))
    for row, who in enumerate(order):
        time, is_ours = step.milliseconds[who], who == OURS
        bar = axes.barh(row, time, height=0.72, color=OUR_BAR if is_ours else PEER_BAR)
        label = f"{NAMES.get(who, who)}: {time:.{0 if time >= 100 else 1 if time >= 10 else 2}f} ms"
        label += "" if is_ours else f", {time / ours:.2f}\N{MULTIPLICATION SIGN}"
        axes.bar_label(bar, [label], padding=4, color=OUR_BAR if is_ours else INK)
    name, _, size = step.title.replace(" step", "").partition(", ")
    axes.set_title(f"{name}\n{size}", loc="left", color=INK, fontsize="medium", fontweight="bold")
    axes.set_xlim(0, 2.3 * max(step.milliseconds.values()))  # The rest is room for the labels.
    axes.set_axis_off()


def draw(steps: list[Step], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [steps[start : start + COLUMNS] for start in range(0, len(steps), COLUMNS)]
    bars = [max(len(step.milliseconds) for step in row) for row in rows]
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure = Figure(figsize=(10, 0.6 + 0.55 * len(rows) + 0.23 * sum(bars)), layout="constrained")
        grid = figure.add_gridspec(len(rows), COLUMNS, height_ratios=bars, hspace=0.08)
        for place, step in enumerate(steps):
            draw_step(axes := figure.add_subplot(grid[place]), step)
            axes.set_ylim(bars[place // COLUMNS] - 0.5, -0.5)
        settings = "; ".join(dict.fromkeys(step.setting for step in steps))
        caption = "Time of a whole training step, and each peer's as a multiple of ours. Shorter is faster."
        figure.supxlabel(
            f"{caption}\nEach panel is one run, on its own scale from zero. {settings}.", color=INK, size=10
        )
        # The figures travel in the file, which lets a test see that it is stale.
        figure.savefig(path, format="svg", transparent=True, metadata={"Description": json.dumps(steps), "Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="a folder of SUITE.json (default: the committed)")
    parser.add_argument("--out", type=Path, default=CHART, help="the SVG file (default: the README's)")
    arguments = parser.parse_args()
    arguments.results, arguments.out = (Path(os.path.expanduser(path)) for path in (arguments.results, arguments.out))
    if not (steps := read_steps(arguments.results)):
        sys.exit(f"benchmark: {arguments.results} has no results. Run: python -m benchmarks {' '.join(SUITES)}")
    try:
        draw(steps, arguments.out)
    except ModuleNotFoundError as error:
        sys.exit(f'benchmark: {error}. Run: pip install -e ".[plot]"')
    print(f"Drew {len(steps)} steps in {arguments.out}")


if __name__ == "__main__":
    main()
