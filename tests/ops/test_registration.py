"""opcheck for every registered op, on the arguments that the public functions give it."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fastops
from fastops.models import GPT, GPTConfig
from fastops.ops.core.registry import OPERATORS, Operator
from tests.cases import CASES
from tests.ops.comparison import gradients, upstream_for


def snapshot(x):
    """A leaf with the same strides. Unwritten outputs may hold NaN, which opcheck cannot compare."""
    copy = (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        if 0 not in x.stride()
        else torch.empty_like(x)
    )
    return copy.copy_(x.detach().nan_to_num()).requires_grad_(x.requires_grad and torch.is_grad_enabled())


pytestmark = pytest.mark.filterwarnings("ignore:.* are broadcast")


@functools.cache
def first_calls(backend_name, device):
    calls = {}

    def recording(method):
        original = getattr(Operator, method)

        def record(op, *args):
            if op.name not in calls:
                calls[op.name] = tree_map_only(torch.Tensor, snapshot, args)
            return original(op, *args)

        return mock.patch.object(Operator, method, record)

    with recording("__call__"), recording("without_gradient"):
        for case in CASES:
            for sample in (case.small, *case.samples[:3]):
                tensors, call = sample.make(torch.float32, device)
                outputs = call(case.op, *tensors)
                gradients(outputs, tensors, upstream_for(outputs))
        parameters = [torch.randn(size, device=device, requires_grad=True) for size in (3, 40)]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        fastops.optim.clip_grad_norm_(parameters, 1.0)
        fastops.optim.AdamW(parameters, amsgrad=True).step()
        images, labels = torch.randint(256, (3, 2, 4, 5), dtype=torch.uint8), torch.arange(3)
        next(iter(fastops.data.ImageBatches(images, labels, 2, crop_padding=1, flip=True, device=device)))
        fastops.fuse(lambda x, y, scale: x * y * scale)(parameters[0], parameters[1][:, None], 0.5)
        x = torch.randn(2, 3, 3, 16, device=device).permute(0, 3, 1, 2)
        fastops.nn.ConvBatchNorm2d(16, 16, 1).to(device)(x, residual=x)
        with torch.autocast(device, torch.bfloat16):
            GPT(GPTConfig(9, 4, 1, 16, 2)).to(device)(*torch.randint(9, (2, 2, 3), device=device)).backward()
        with torch.no_grad():
            fastops.nn.KVCache(8).append(*torch.randn(2, 1, 3, 2, 8, device=device))
    return {"copy_into": (torch.zeros(3, 5, device=device), torch.randn(5, device=device)), **calls}


@pytest.mark.parametrize("name", sorted(OPERATORS))
@pytest.mark.slow
def test_opcheck(backend, name):
    backend.must_launch = name != "fused"  # The emulator runs no generated kernel.
    torch.library.opcheck(OPERATORS[name].op, first_calls(backend.name, backend.device)[name])
