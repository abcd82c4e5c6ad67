"""Writes the tables of docs/benchmarks.md from the committed results. Needs no GPU.

A table follows a line `<!-- SUITES: PATTERN; OPTIONS -->`, and has the races of those suites whose names match. Its
options are the columns to put beside the ratios (ms, rate, GiB, MiB, saved), and the geometric mean of each whole
group: `mean` against each peer, or `least` against the fastest peer of each race.
"""

import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.report import OURS, Result, load_results, mean_speedups

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PAGE = ROOT / "benchmarks" / "results", ROOT / "docs" / "benchmarks.md"
_TABLE = re.compile(r"^(<!-- ([\w ]+): (.*); (.*) -->\n)(?:\|.*\n)*", re.MULTILINE)
Row = dict[str, str]  # by heading


def _stem(name: str) -> str:
    return re.sub(" (forward|backward|and backward)$", "", name)


def _three_digits(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _ratio(value: float) -> str:
    return _three_digits(value) if value >= 1 else f"{value:.2f}"


def _memory(sizes: dict[str, float], mib: int) -> str:
    return ", ".join(f"{who} {_three_digits(size / mib)}" for who, size in sizes.items() if size)


_COLUMNS: dict[str, Callable[[Result], Row]] = {
    "ms": lambda result: {"ms": _three_digits(result.milliseconds[OURS])},
    "rate": lambda result: {result.rate()[1]: result.rate()[0]} if result.flops or result.bytes else {},
    "GiB": lambda result: {"GiB": _memory(result.peak_mib, 1024)},
    "MiB": lambda result: {"MiB": _memory(result.peak_mib, 1)},
    "saved": lambda result: {"saved for backward, MiB": _memory(result.saved_mib, 1)},
}


def _row(result: Result, options: Sequence[str]) -> Row:
    own = {heading: cell for each in options if each in _COLUMNS for heading, cell in _COLUMNS[each](result).items()}
    return own | {who: _ratio(result.speedup(who)) for who in result.peers}


def _rows(results: Sequence[Result], pattern: str, options: Sequence[str]) -> Iterator[tuple[str, Row]]:
    picked = [result for result in results if re.search(pattern, result.name)]
    if not picked:
        raise LookupError(f"no race has a name like {pattern!r}")
    yield from ((_stem(result.name), _row(result, options)) for result in picked)
    for group in dict.fromkeys(result.group for result in picked if result.group):
        members = [result for result in results if result.group == group]
        count = len({_stem(result.name) for result in results if _stem(result.group) == _stem(group)})
        label = f"{_stem(group)}, geometric mean of {count}"
        if "mean" in options and count > 1:
            yield label, {who: _ratio(mean) for who, mean in mean_speedups(members).items()}
        if "least" in options:
            mean = statistics.geometric_mean(min(map(result.speedup, result.peers)) for result in members)
            yield f"{label}, each against its fastest peer", {members[0].peers[0]: _ratio(mean)}


def table(results: Sequence[Result], pattern: str, options: Sequence[str]) -> str:
    """Forward and backward share a row."""
    rows: dict[str, list[Row]] = {}
    for name, row in _rows(results, pattern, options):
        rows.setdefault(name, []).append(row)
    found = dict.fromkeys(heading for pair in rows.values() for row in pair for heading in row)
    headings = sorted(found, key=lambda heading: (heading.endswith("iB"), heading not in ("ms", "TFLOP/s", "TB/s")))
    lines = [["", *headings]]
    for name, pair in rows.items():
        label = re.sub(r"(?<=\d)x(?=\d)", "\N{MULTIPLICATION SIGN}", name).replace(">", "\N{RIGHTWARDS ARROW}")
        lines.append([label, *(" / ".join(row[heading] for row in pair if heading in row) for heading in headings)])
    head, *body = ["|" + "".join(f" {cell} |" if cell else " |" for cell in line) + "\n" for line in lines]
    return head + "|---" * len(lines[0]) + "|\n" + "".join(body)


def filled(page: str, folder: Path) -> str:
    def fill(match: re.Match[str]) -> str:
        marker, suites, pattern, options = match.groups()
        results = [result for suite in suites.split() for result in load_results(folder / f"{suite}.json")]
        return marker + table(results, pattern, options.split(", "))

    return _TABLE.sub(fill, page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), RESULTS), encoding="utf-8")
