"""Keeps a resumed run on the data that it began with."""

import hashlib

import torch
from torch import Tensor

from fastops.monitor import RunError


def hold_to_data(optimizer: torch.optim.Optimizer, *data: Tensor | str) -> None:
    """Call it once the checkpoint is loaded. The digest is one of the optimizer's options, which a file may lack."""
    digest = hashlib.sha256()
    for part in data:
        digest.update(part.encode() if isinstance(part, str) else part.cpu().contiguous().numpy())
    if optimizer.param_groups[0].setdefault("data_sha256", digest.hexdigest()) != digest.hexdigest():
        raise RunError("the run began on other data: resume it with the same --data, or start in another --run-dir")
