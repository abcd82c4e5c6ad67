"""Calls that launch every kernel, on every path. Nothing is compared: the sanitizer is the judge."""

import os
from functools import partial
from unittest import mock

import torch

import fastops
from fastops.models import GPT, GPTConfig, ResNet
from tests.cases import CASES, matrix
from tests.ops.comparison import DTYPES, as_tuple, gradients, leaves, off_by_one, upstream_for
from tests.ops.test_gemm import SM90_PLANS


def read(tensors):
    """initcheck reports an unwritten element only once a kernel reads it."""
    for tensor in tensors:
        tensor.detach().ne(0)


def differentiate(op, sample, dtype, device, lay_out=lambda x: x, deterministic=False, tf32=False, **environment):
    tensors, call = sample.make(dtype, device)
    tensors = leaves(tensors, lay_out)
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    try:
        with mock.patch.dict(os.environ, environment):
            outputs = as_tuple(call(op, *tensors))
            read([*outputs, *gradients(outputs, tensors, upstream_for(outputs))])
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")


def case_calls(case):
    for index, sample in enumerate(case.samples):
        run = partial(differentiate, case.op, sample)
        for dtype in DTYPES if index == 0 else (torch.bfloat16, torch.float32):
            yield f"{case.name} {index} {dtype}", partial(run, dtype)
        for path in case.lower_paths:
            yield f"{case.name} {index} {path}", partial(run, torch.bfloat16, FASTOPS_PATH=path)
    first = partial(differentiate, case.op, case.samples[0])
    yield f"{case.name} unaligned", partial(first, torch.bfloat16, lay_out=off_by_one)
    if case.lower_paths:
        yield f"{case.name} tf32", partial(first, torch.float32, tf32=True)
        for path in ("sm90", *case.lower_paths):
            yield f"{case.name} {path} in order", partial(first, torch.float16, deterministic=True, FASTOPS_PATH=path)


def train(model, loss_of, optimizer_class=fastops.optim.AdamW, **options):
    parameters = list(model.parameters())
    with torch.autocast(parameters[0].device.type, torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    fastops.optim.clip_grad_norm_(parameters, 1.0)
    optimizer_class(parameters, lr=1e-3, **options).step()
    read(parameters)


def language_model(style, device):
    model = GPT(GPTConfig(300, 160, layers=1, width=128, heads=2, style=style, dropout=0.1)).to(device)
    tokens = torch.randint(300, (2, 161)).to(device)
    train(model, lambda model: model(tokens[:, :-1], tokens[:, 1:]), max_grad_norm=1.0)
    read([model.eval().bfloat16().generate(tokens[:, :140], 2, temperature=0)])


def image_model(optimizer_class, device):
    pixels, labels = torch.randint(256, (4, 3, 40, 40), dtype=torch.uint8), torch.arange(4)
    x, labels = next(iter(fastops.data.ImageBatches(pixels, labels, 4, crop_padding=2, flip=True, device=device)))
    model = ResNet((2, 1, 1, 1), bottleneck=True, num_classes=4, width=16).to(device)
    train(model, lambda model: fastops.functional.cross_entropy(model(x), labels), optimizer_class, momentum=0.9)


def fused_function(device):
    function = fastops.fuse(lambda x, y, b: torch.relu(x * y + b))
    for cols in (64, 67):
        inputs = [torch.randn(shape).to(device).requires_grad_() for shape in ((70, cols), (70, 1), (cols,))]
        y = function(*inputs)
        read([y, *torch.autograd.grad(y, inputs, torch.randn_like(y))])


def calls():
    """Pairs of a name and a function of the device."""
    for case in CASES:
        yield from case_calls(case)
    layers = matrix.two_layers((392,), 200, 264)
    for plan in [*SM90_PLANS, "sm80,3,1"]:
        settings = {"FASTOPS_GEMM_PLAN": plan, "FASTOPS_PATH": "sm80" if plan.startswith("sm80") else "sm90"}
        yield f"mlp {plan}", partial(differentiate, fastops.functional.mlp, layers, torch.bfloat16, **settings)
    one_row = matrix.layer((1,), 75, 1096)
    yield "linear of one row", partial(differentiate, fastops.functional.linear, one_row, torch.bfloat16)
    for style in ("gpt2", "llama"):
        yield f"GPT {style}", partial(language_model, style)
    for optimizer_class in (fastops.optim.SGD, fastops.optim.RMSprop):
        yield f"ResNet {optimizer_class.__name__}", partial(image_model, optimizer_class)
    yield "fuse", fused_function
