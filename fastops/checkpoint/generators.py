"""The state of the global random number generators."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def capture(gpus: Sequence[torch.device]) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(gpu) for gpu in gpus],
    }


def restore(state: dict[str, Any], gpus: Sequence[torch.device]) -> None:
    """The GPUs' states go to `gpus` in order, so that a run may move to another card."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for gpu_state, gpu in zip(state["cuda"], gpus, strict=False):
        torch.cuda.set_rng_state(gpu_state, gpu)
