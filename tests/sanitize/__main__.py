"""Runs every kernel under each tool of compute-sanitizer. The status is 1 if any reports a fault."""

import argparse
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.sanitize.reports import is_false, reports_in
from tests.sanitize.watchdog import STEP, run_logged

TOOLS = ("racecheck", "initcheck", "memcheck", "synccheck")


def work(tool, share, shares, only, skipped):
    import torch

    from tests.sanitize.workload import calls

    torch.set_num_threads(1)
    torch.zeros(1, device="cuda")  # The tool reports a share that never reaches the GPU.
    # initcheck does not see TMA's stores, and so would report every read of what they wrote.
    wanted = [
        call for call in calls() if re.search(only, str(call)) and not (tool == "initcheck" and call.may_store_by_tma)
    ]
    for call in wanted[share::shares][skipped:]:
        print(f"{STEP}{call}", flush=True)  # A report follows the name of its call.
        torch.manual_seed(0)
        call("cuda")
        torch.cuda.synchronize()
    time.sleep(2)  # Python aborts if it exits while autograd's thread is still freeing the last graph.


def sanitize(tool, share, arguments):
    log = arguments.logs / f"{tool}-{share}.log"
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "0", "--show-backtrace", "device"]
    # cuda-bindings probes the driver with calls that fail. Our own statuses are all checked.
    command += ["--report-api-errors", "no", "--destroy-on-device-error", "kernel"] if tool == "memcheck" else []
    command += [
        sys.executable,
        "-m",
        "tests.sanitize",
        f"--tools={tool}",
        f"--share={share}",
        f"--shares={arguments.shares}",
    ]
    # With the allocator's cache, a stray access would land in another tensor, and fresh memory would count as written.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command += [f"--only={arguments.only}", "--skip"]
    status = run_logged(command, log, environment, 40 if tool == "initcheck" else 90)
    reports = reports_in(log.read_text(errors="replace"))
    false = sum(map(is_false, reports))
    has_failed = status != 0 or false < len(reports)
    print(f"{tool}, share {share}: {f'see {log}' if has_failed else 'clean'}; {false} false reports", flush=True)
    return has_failed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sanitize", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--only", default="", metavar="PATTERN", help="make only the calls whose name matches")
    parser.add_argument("--shares", type=int, default=4, help="processes for each tool (default: %(default)s)")
    parser.add_argument("--logs", type=Path, default=Path("build/sanitize"))
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--skip", type=int, default=0, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.share is not None:
        return work(*arguments.tools, arguments.share, arguments.shares, arguments.only, arguments.skip)
    if not shutil.which("compute-sanitizer"):
        return "compute-sanitizer is not on PATH; it comes with the CUDA toolkit"
    arguments.logs.mkdir(parents=True, exist_ok=True)
    jobs = [(tool, share) for tool in arguments.tools for share in range(arguments.shares)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return int(any(list(pool.map(lambda job: sanitize(*job, arguments), jobs))))


sys.exit(main())
