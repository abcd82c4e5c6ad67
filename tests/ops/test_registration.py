"""opcheck for every registered op, on the arguments that the public functions give it."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fastops
from fastops.models import GPT, GPTConfig, ResNet
from fastops.ops.core.layer import Adapted, Layer, flat_arguments
from fastops.ops.core.paths import SM90, best_path
from fastops.ops.core.registry import OPERATORS, Operator
from fastops.ops.layers.linear import Options, linear
from fastops.ops.matrix.linear_kernels import linear_wgrad_pair
from tests.cases import CASES
from tests.nn import test_folded_norm
from tests.ops.comparison import gradients, upstream_for
from tests.ops.test_float8_kernels import call_every_op
from tests.patching.comparison import patched_copy
from tests.patching.language_models import tiny_model
from tests.patching.test_dense import output_and_inputs
from tests.patching.test_image_blocks import block_and_arguments


def snapshot(x):
    """A leaf with the same strides. Unwritten outputs may hold NaN, which opcheck cannot compare."""
    copy = (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        if 0 not in x.stride()
        else torch.empty_like(x)
    )
    if x.dtype == torch.float8_e4m3fn:
        return copy.copy_(x)
    return copy.copy_(x.detach().nan_to_num()).requires_grad_(x.requires_grad and torch.is_grad_enabled())


def cast_and_flat(x, addend, weights, options, dtype=None):
    return flat_arguments(x.to(dtype or x.dtype), addend, weights, options)


pytestmark = pytest.mark.filterwarnings("ignore:.* are broadcast")


@functools.cache
def first_calls(backend_name, device):
    calls = {}

    def recording(cls, method, flatten=lambda *args: args):
        original = getattr(cls, method)

        def record(op, *args):
            if op.name not in calls:
                calls[op.name] = tree_map_only(torch.Tensor, snapshot, flatten(*args))
            return original(op, *args)

        return mock.patch.object(cls, method, record)

    with recording(Operator, "__call__"), recording(Operator, "run"), recording(Layer, "__call__", cast_and_flat):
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
        matrix = torch.randn(5, 12, device=device)
        matrix.grad = torch.randn_like(matrix)
        fastops.optim.Muon([matrix]).step()
        images, labels = torch.randint(256, (3, 2, 4, 5), dtype=torch.uint8), torch.arange(3)
        next(iter(fastops.data.ImageBatches(images, labels, 2, crop_padding=1, flip=True, device=device)))
        fastops.fuse(lambda x, y, scale: x * y * scale)(parameters[0], parameters[1][:, None], 0.5)
        x = torch.randn(2, 3, 3, 16, device=device).permute(0, 3, 1, 2)
        fastops.nn.ConvBatchNorm2d(16, 16, 1).to(device)(x, residual=x)
        ResNet((1, 1, 1, 1), bottleneck=False, num_classes=2, width=2).to(device)(
            x[:, :3].repeat(1, 1, 12, 12)
        ).sum().backward()
        fastops.nn.NarrowMLP(3, 72, 5, 2).to(device, torch.bfloat16)(x.bfloat16()).sum().backward()
        gpt, tokens = GPT(GPTConfig(9, 4, 1, 16, 2)).to(device), torch.randint(9, (2, 3), device=device)
        for _ in range(2):
            with torch.autocast(device, torch.bfloat16):
                gpt(tokens, tokens).backward()
        for name in ("convnext", "excitation", "diffusers, with a shortcut"):
            block, arguments = block_and_arguments(name, device, torch.float32)
            patched_copy(block)(*arguments)
        fastops.nn.MoE(8, 8, 3).to(device)(torch.randn(5, 8, device=device)).sum().backward()
        output, inputs = output_and_inputs(0.0, device, torch.float32)
        patched_copy(output)(*inputs)
        llama = patched_copy(tiny_model("llama", device))
        llama(tokens)
        torch.no_grad()(llama)(tokens)
        x, *layer = [
            torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 8), (5, 8), (2, 8), (5, 2))
        ]
        linear.adapted(x, None, Adapted(layer[0], None, *layer[1:], 2.0), Options(x.dtype)).sum().backward()
        with torch.no_grad():
            fastops.nn.KVCache(8).append(*torch.randn(2, 1, 3, 2, 8, device=device))
        grad = torch.randn(6, 8, device=device)
        linear_wgrad_pair(*[grad, grad, torch.float32, torch.float32] * 2, False)
        call_every_op(device, 5, 128, 24)
        test_folded_norm.call_every_op(device)
    return {"copy_into": (torch.zeros(3, 5, device=device), torch.randn(5, device=device)), **calls}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.float8] * ("float8" in name)) for name in sorted(OPERATORS)]
)
@pytest.mark.slow
def test_opcheck(backend, name, monkeypatch):
    if name.startswith("float8"):  # The check of the schema compares inputs by allclose, which takes no FP8.
        monkeypatch.setattr(torch, "allclose", lambda a, b, **_: torch.equal(a.double(), b.double()))
    if OPERATORS[name].family == "folding" and best_path(torch.device(backend.device)) != SM90:
        pytest.skip("only Hopper folds")
    backend.must_launch = name != "fused"  # The emulator runs no generated kernel.
    is_eager_only = name == "linear_backward_accumulate"  # A compiler is never shown a `.grad`.
    only = {"test_utils": ("test_schema", "test_faketensor")} if is_eager_only else {}
    torch.library.opcheck(OPERATORS[name].op, first_calls(backend.name, backend.device)[name], **only)
