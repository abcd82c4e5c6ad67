"""Tells the owner of a GPU on which the kernels have never run."""

import re
import warnings

import torch

from fastops.ops.core.torch_internals import when_cuda_starts

_TRIED = re.compile(r"\bH[12]00\b")
_seen: set[str] = set()


def say_if_untried() -> None:
    """Waits for CUDA to start, since starting it here would break a program that forks later."""
    if torch.cuda.is_available():
        when_cuda_starts(_say)


def _say() -> None:
    for name in map(torch.cuda.get_device_name, range(torch.cuda.device_count())):
        if name not in _seen and not _TRIED.search(name):
            _seen.add(name)
            warnings.warn(
                f"fastops.patch: the kernels have run only on the H100 and the H200, and this is a {name}."
                " fastops.compare(model, step) shows whether they are right and pay here",
                stacklevel=1,
            )
