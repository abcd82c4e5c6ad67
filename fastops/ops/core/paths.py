"""Which kernels a device runs, for a layer that arranges its calls by that. csrc/common/gpu.h decides alike."""

import functools
import os

import torch

SIMT, SM80, SM90 = range(3)
_FORCED = {"simt": SIMT, "sm80": SM80}


@functools.cache
def _available(device: torch.device) -> int:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return SM90 if capability == (9, 0) else SM80 if capability >= (8, 0) else SIMT


def best_path(device: torch.device) -> int:
    """Off CUDA it is Hopper's, so that the plain implementations test that arrangement."""
    return min(_available(device), _FORCED.get(os.environ.get("FASTOPS_PATH", ""), SM90))
