"""The host's time to queue a GPT-2 124M training step, in this checkout and in others, which take turns.

Hosts differ twofold, so only a ratio from one run says whether a change has helped.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import require_gpu
from benchmarks.report import save_report

PHASES = ("forward", "backward", "optimizer", "zero_grad")

# It takes one step, from an empty queue, for each line that it reads. It uses only what every release has.
_WORKER = """
import sys, time, torch, fastops
from fastops.models import GPT, GPTConfig

model = GPT(GPTConfig(vocab_size=50304)).cuda()
optimizer = fastops.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
tokens, targets = torch.randint(50304, (2, 16, 1024), device="cuda")
for _ in sys.stdin:
    times = [time.perf_counter()]
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, targets)
    for phase in (loss.backward, optimizer.step, optimizer.zero_grad):
        times.append(time.perf_counter())
        phase()
    times.append(time.perf_counter())
    assert loss.isfinite()
    print([1e3 * (end - start) for start, end in zip(times, times[1:])], flush=True)
"""


def take_step(worker: "subprocess.Popen[str]") -> list[float]:
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def measure(checkouts: list[Path], rounds: int = 12, steps: int = 8) -> list[dict[str, float]]:
    """Median milliseconds. A turn's first steps warm the processor's caches, and do not count."""
    with contextlib.ExitStack() as stack:
        command, pipe = [sys.executable, "-c", _WORKER], subprocess.PIPE
        workers = [
            stack.enter_context(subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True))
            for folder in checkouts
        ]
        times: list[list[list[float]]] = [[] for _ in workers]
        for _ in range(rounds):
            for worker, taken in zip(workers, times, strict=True):
                taken += [take_step(worker) for _ in range(steps)][3:]
    columns = [[*zip(*taken, strict=True), list(map(sum, taken))] for taken in times]
    names = (*PHASES, "step")
    return [dict(zip(names, [round(statistics.median(c), 2) for c in each], strict=True)) for each in columns]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_step", description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, metavar="CHECKOUT", help="its folder's name labels its row")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for host_step.json")
    arguments = parser.parse_args()
    require_gpu()
    names = ["this checkout", *[folder.name for folder in arguments.others]]
    rows = dict(zip(names, measure([Path(__file__).parents[1], *arguments.others]), strict=True))
    print(*[f"{name}: {row}" for name, row in rows.items()], sep="\n")
    save_report(arguments.out / "host_step.json", {"milliseconds": rows})


if __name__ == "__main__":
    main()
