import itertools

import torch

from tests.cases.spec import Indices


class Offsets(Indices):
    """The starts of spans of the given sizes, and then their end."""

    def __init__(self, *sizes, dtype=torch.int64):
        self.sizes, self.dtype = sizes, dtype

    def make(self, dtype, device):
        return torch.tensor([0, *itertools.accumulate(self.sizes)], dtype=self.dtype, device=device)
