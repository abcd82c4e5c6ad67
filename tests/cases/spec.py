"""The vocabulary of the case table."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.cases.draw import Draw

FLOAT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INDEX_DTYPES = [torch.int64, torch.int32]
REDUCTIONS = ["mean", "sum", "none"]


class Random:
    """A normal tensor in the dtype under test. It gets a gradient unless it is `constant`."""

    def __init__(self, *shape, scale=1.0, shift=0.0, constant=False, dtype=None, wide=False, device=None):
        self.shape, self.scale, self.shift, self.constant = shape, scale, shift, constant
        self.dtype, self.wide, self.device = dtype, wide, device

    def make(self, dtype, device):
        if self.wide and dtype != torch.float64:
            dtype = torch.float32
        values = torch.randn(self.shape, dtype=torch.float64) * self.scale + self.shift
        return values.to(self.device or device, self.dtype or dtype).requires_grad_(not self.constant)


class Indices:
    """Below `limit`, with about a quarter replaced by `ignored` if that is given."""

    def __init__(self, *shape, limit, ignored=None, dtype=torch.int64):
        self.shape, self.limit, self.ignored, self.dtype = shape, limit, ignored, dtype

    def make(self, dtype, device):
        values = torch.randint(self.limit, self.shape)
        if self.ignored is not None:
            values.view(-1)[1::4] = self.ignored
        return values.to(device, self.dtype)


class Sample:
    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    @property
    def recipes(self):
        """What makes each of its tensors."""
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Random | Indices)]

    def make(self, dtype, device):
        """The sample's tensors, and a function that calls an op on them, or on stand-ins for them."""
        values = [*self.args, *self.kwargs.values()]
        places = [index for index, value in enumerate(values) if isinstance(value, Random | Indices)]

        def call(op, *tensors):
            filled = list(values)
            for place, tensor in zip(places, tensors, strict=True):
                filled[place] = tensor
            return op(*filled[: len(self.args)], **dict(zip(self.kwargs, filled[len(self.args) :], strict=True)))

        return [recipe.make(dtype, device) for recipe in self.recipes], call


@dataclass
class Case:
    op: Callable
    reference: Callable  # independent of fastops, on torch's own ops
    small: Sample  # every option on, and few enough elements for gradcheck
    samples: list[Sample]  # The first is typical, and aligned: the checks of layouts and streams use it.
    empty: list[Sample]
    bad: list[tuple[Sample, type[Exception], str]]
    draw: Callable[[Draw], Sample] | None = None  # random sizes and options; a test requires it
    large: tuple[Sample, ...] = ()  # too slow for the emulator
    lower_paths: tuple[str, ...] = ()  # the values of FASTOPS_PATH that change the half-precision kernel

    @property
    def name(self):
        return self.op.__name__
