"""Times every sm90 tile on a range of products, beside the plan that the rule picks: the data for plan.cpp."""

import os
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gemm import LARGE_SHAPES, THIN_SHAPES
from benchmarks.harness import require_gpu
from benchmarks.timing import Runner, medians, time_on_gpu
from fastops import functional as F

TILES = {"wide": (128, 256), "ping_pong": (128, 192), "square": (192, 192), "medium": (128, 128), "thin": (64, 64)}


def plans(m: int, n: int, k: int) -> Iterator[str]:
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    for name, (tile_m, tile_n) in TILES.items():
        tiles = -(-m // tile_m) * -(-n // tile_n)
        if name == "thin" and tiles > 4 * multiprocessors:
            continue
        filling = {waves * multiprocessors // tiles for waves in (1, 2, 3)}
        for splits in sorted({1} | {count for count in filling if 1 < count <= k // 256}):
            for cluster in (1, 2) if m > tile_m and name != "thin" else (1,):
                yield f"{name},{splits},{cluster}"


def forced(plan: str, a: Tensor, b: Tensor) -> Runner:
    def run() -> None:
        with mock.patch.dict(os.environ, FASTOPS_GEMM_PLAN=plan):
            F.matmul(a, b)

    return run


def survey(label: str, a: Tensor, b: Tensor) -> None:
    (m, k), n = a.shape, b.shape[1]
    runners = {"cuBLAS": lambda: a @ b, "rule": lambda: F.matmul(a, b)}
    times = medians(time_on_gpu(runners | {plan: forced(plan, a, b) for plan in plans(m, n, k)}, repeats=5))
    print(
        f"{label} {m}x{n}x{k}:",
        *(f"{who} {1e3 * ms:.1f}" for who, ms in sorted(times.items(), key=lambda item: item[1])),
        sep="  ",
    )


def main() -> None:
    require_gpu()
    print("microseconds, fastest first")
    for m, n, k in [*LARGE_SHAPES, (16384, 768, 768), (1024, 1024, 1024), (4096, 512, 128), *THIN_SHAPES]:
        x, weight, grad = (
            torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (n, k), (m, n))
        )
        survey("forward", x, weight.t())
        survey("dgrad", grad, weight)
        survey("wgrad", grad.t(), x)


if __name__ == "__main__":
    main()
