"""How fast this card can multiply and copy, measured once in a process with torch's own kernels."""

import functools
from collections.abc import Callable

import torch

from fastops.ops.core.torch_internals import allows_tf32, scaled_mm

_COPY_BYTES = 256 << 20  # several times the largest L2 cache
_TRIALS = 5


def _best_seconds(run: Callable[[], object], device: torch.device) -> float:
    stream = torch.cuda.current_stream(device)
    marks = []
    run()  # A first call loads its kernel.
    run()  # This one keeps the card busy while the timed ones are queued.
    for _ in range(_TRIALS):
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        run()
        marks.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))
    stream.synchronize()
    return min(start.elapsed_time(stop) for start, stop in marks) / 1e3


@functools.cache
def bytes_per_second(device: torch.device) -> float:
    source, target = torch.ones(2, _COPY_BYTES // 4, dtype=torch.float32, device=device)
    return 2 * _COPY_BYTES / _best_seconds(lambda: target.copy_(source), device)


def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    return _product_rate(device, dtype, dtype == torch.float32 and allows_tf32())


@functools.cache
def _product_rate(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    drawn = torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype
    side = 16384 // drawn.itemsize
    # Zeros would draw less power, and so run faster. A generator of its own leaves the run's random numbers alone.
    a = torch.randn(side, side, dtype=drawn, device=device, generator=torch.Generator(device))
    if drawn != dtype:
        a, one = a.to(dtype), torch.ones((), device=device)
        multiply = functools.partial(scaled_mm, a, a.T, one, one, out_dtype=drawn, use_fast_accum=True)
        return 2 * side**3 / _best_seconds(multiply, device)
    out = torch.empty_like(a)
    return 2 * side**3 / _best_seconds(lambda: torch.mm(a, a.T, out=out), device)
