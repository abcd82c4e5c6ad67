"""Times the first GPT-2 124M training step from an empty cache, which has to build every kernel that it runs."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import require_gpu
from benchmarks.report import save_report
from fastops.toolchain import jobs
from fastops.toolchain.cache import LOG

_FIRST_STEP = """
import sys, time, torch, fastops
from fastops.models import GPT, GPTConfig

device = sys.argv[1]
config = GPTConfig() if device == "cuda" else GPTConfig(256, 32, 1, 32, 2)
model = GPT(config).to(device)
optimizer = fastops.optim.AdamW(model.parameters())
tokens, targets = torch.randint(config.vocab_size, (2, 8, config.context_length), device=device)
start = time.monotonic()
with torch.autocast(device, torch.bfloat16):
    loss = model(tokens, targets)
loss.backward()
optimizer.step()
assert loss.isfinite() and all(parameter.isfinite().all() for parameter in model.parameters())
print(time.monotonic() - start)
"""


def seconds_by_unit(cache: Path) -> dict[str, float]:
    """From the build logs, longest first."""
    times = {
        f"{log.parent.name.split('-')[0]}: {unit}": float(seconds)
        for log in cache.glob(f"*/{LOG}")
        for seconds, unit in re.findall(r"^# ([\d.]+) s for (.+)$", log.read_text(), re.MULTILINE)
    }
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def measure(device: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as cache:
        start = time.monotonic()
        child = subprocess.run(
            [sys.executable, "-c", _FIRST_STEP, device],
            env={**os.environ, "FASTOPS_CACHE": cache},
            stdout=subprocess.PIPE,
            check=True,
        )
        whole, units = time.monotonic() - start, seconds_by_unit(Path(cache))
    return {
        "device": device,
        "jobs": jobs.limit(),
        "first_step_seconds": round(float(child.stdout.split()[-1]), 1),
        "process_seconds": round(whole, 1),
        "compiler_seconds": round(sum(units.values()), 1),
        "longest_units": dict(list(units.items())[:12]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cold_start", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a dry run, with no build")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for cold_start.json")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        require_gpu()
    report = measure(arguments.device)
    print(json.dumps(report, indent=1))
    save_report(arguments.out / "cold_start.json", report)


if __name__ == "__main__":
    main()
