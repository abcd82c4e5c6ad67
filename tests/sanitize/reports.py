"""Reads compute-sanitizer's log."""

import re

_PREFIX = "========= "
_FRAME = re.compile(r"COMPUTE-SANITIZER|ERROR SUMMARY|RACECHECK SUMMARY")


def is_false(report):
    """At the end of a ragged row, cp.async reads fewer than 16 bytes and zeroes the rest. The tools count all 16."""
    is_copy = "read of size 16 bytes" in report and re.search(
        r"at void fastops::(gemm::|moe::grouped_)sm80_kernel<", report
    )
    return bool(is_copy) and ("Uninitialized" in report or "is inside the nearest allocation" in report)


def reports_in(log):
    lines = [line.removeprefix(_PREFIX) for line in log.splitlines() if line.startswith(_PREFIX)]
    reports = re.split(r"\n(?=\S)", "\n".join(line for line in lines if line.strip()))
    return [report for report in reports if report and not _FRAME.match(report)]
