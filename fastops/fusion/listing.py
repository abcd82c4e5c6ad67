"""The source of the kernels that a call would run, found without running any."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastops.fusion.execution import allocate, plan_for
from fastops.fusion.gradient import differentiate
from fastops.fusion.op import padded_shapes
from fastops.fusion.program import Program


def _without_data(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors]


def forward(program: Program, tensors: Sequence[Tensor], sum_shapes: Sequence[int] = ()) -> str:
    tensors = _without_data(tensors)
    launches = plan_for(program, tensors, allocate(program, tensors, sum_shapes)).launches
    return "\n".join(dict.fromkeys(launch.source for launch in launches))


def backward(program: Program, tensors: Sequence[Tensor]) -> str:
    wanted = tuple(position for position, x in enumerate(tensors) if x.requires_grad)
    incoming = tuple(index for index in range(len(program.outputs)) if differentiate(program, wanted, (index,)))
    if not (derived := differentiate(program, wanted, incoming)):
        return ""
    outputs = allocate(program, _without_data(tensors), ())
    operands = [*(tensors[position] for position in derived.reads), *(outputs[index] for index in incoming)]
    shapes = [tensors[position].shape for position in derived.yields]
    return forward(derived.program, operands, padded_shapes(shapes, outputs[0].dim()))
