"""Calls that launch every kernel, on every path. Nothing is compared: the sanitizer is the judge."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch

import fastops
from fastops.models import GPT, GPTConfig, ResNet
from tests.cases import CASES, matrix
from tests.cases.attention import heads
from tests.cases.spec import Indices, Random, Sample
from tests.nn import test_folded_norm
from tests.ops import test_experts, test_float8_kernels, test_lora
from tests.ops.comparison import (
    DTYPES,
    HALF_DTYPES,
    as_tuple,
    gradients,
    leaves,
    off_by_one,
    reversed_strides,
    saved_in,
    upstream_for,
)
from tests.ops.test_gemm import SM90_PLANS, TF32_PLANS

TMA_WRITERS = ("linear", "matmul", "mlp", "gated_mlp", "linear_cross_entropy", "linear_log_probs", "linear_divergence")
TMA_WRITERS += ("grouped_mm", "moe", "narrow_mlp")
TMA_WRITERS += ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
TMA_WRITERS += ("flash_attention", "packed_flash_attention", "scaled_dot_product_attention")


def read(tensors):
    """initcheck reports an unwritten element only once a kernel reads it."""
    for tensor in tensors:
        tensor.detach().ne(0)


def differentiate(op, sample, dtype, device, lay_out=lambda x: x, deterministic=False, tf32=False, saved_as=None):
    tensors, call = sample.make(dtype, device)
    tensors = leaves(tensors, lay_out)
    torch.use_deterministic_algorithms(deterministic)
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = tf32
    try:
        torch.utils.deterministic.fill_uninitialized_memory = False
        with saved_in(saved_as) if saved_as else contextlib.nullcontext():
            outputs = as_tuple(call(op, *tensors))
        read([*outputs, *gradients(outputs, tensors, upstream_for(outputs))])
    finally:
        torch.utils.deterministic.fill_uninitialized_memory = True
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False


@dataclass
class Call:
    name: str
    function: Callable
    path: str = "sm90"
    plan: str = ""
    may_store_by_tma: bool = False

    def __call__(self, device):
        with mock.patch.dict(os.environ, FASTOPS_PATH=self.path, FASTOPS_GEMM_PLAN=self.plan):
            self.function(device)

    def __str__(self):
        return f"{self.name}, {self.plan or self.path}"


def case_calls(case):
    def on_each_path(name, *arguments, **options):
        on_tensor_cores = arguments[1] in HALF_DTYPES or "tf32" in options
        for path in ("sm90", *case.lower_paths) if on_tensor_cores else ("sm90",):
            by_tma = on_tensor_cores and path == "sm90" and case.name in TMA_WRITERS
            run = partial(differentiate, case.op, *arguments, **options)
            yield Call(f"{case.name} {name}, {arguments[1]}", run, path, may_store_by_tma=by_tma)

    for index, sample in enumerate(case.samples):
        for dtype in DTYPES if index == 0 else (torch.bfloat16,):
            yield from on_each_path(index, sample, dtype)
    yield from on_each_path("unaligned", case.samples[0], torch.bfloat16, lay_out=off_by_one)
    if case.name == "max_pool2d":
        yield from on_each_path("saved elsewhere", case.samples[0], torch.bfloat16, saved_as=reversed_strides)
    if case.lower_paths:
        yield from on_each_path("in TF32", case.samples[0], torch.float32, tf32=True)
        yield from on_each_path("deterministic", case.samples[0], torch.float16, deterministic=True)


def train(model, loss_of, optimizer_class=fastops.optim.AdamW, **options):
    parameters = list(model.parameters())
    with torch.autocast(parameters[0].device.type, torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    fastops.optim.clip_grad_norm_(parameters, 1.0)
    optimizer_class(parameters, lr=1e-3, **options).step()
    read(parameters)


def language_model(style, dropout, device, **options):
    model = GPT(GPTConfig(300, 160, layers=1, width=128, heads=2, style=style, dropout=dropout, **options)).to(device)
    tokens = torch.randint(300, (2, 161)).to(device)
    train(model, lambda model: model(tokens[:, :-1], tokens[:, 1:]), max_grad_norm=1.0)
    read([model.eval().bfloat16().generate(tokens[:, :140], 2, temperature=0)])


def image_model(optimizer_class, device):
    pixels, labels = torch.randint(256, (4, 3, 40, 40), dtype=torch.uint8), torch.arange(4)
    x, labels = next(iter(fastops.data.ImageBatches(pixels, labels, 4, crop_padding=2, flip=True, device=device)))
    model = ResNet((2, 1, 1, 1), bottleneck=True, num_classes=4, width=16).to(device)
    train(model, lambda model: fastops.functional.cross_entropy(model(x), labels), optimizer_class, momentum=0.9)


def compact_optimizers(device):
    """Muon in both forms and on padded matrices, with stochastic rounding and 8-bit state."""
    shapes = [(264, 400), (400, 264), (21, 3, 3, 3), (21, 3, 3, 3), (8203,), (5,)]
    parameters = [torch.randn(shape).to(device, torch.bfloat16) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    groups = [{"params": parameters[:4], "use_muon": True}, {"params": parameters[4:]}]
    optimizer = fastops.optim.MuonAdamW(groups, stochastic_rounding=True, state_bits=8)
    optimizer.step()
    read([*parameters, *(value for state in optimizer.state.values() for value in state.values())])


def rarer_kernels(device):
    """A cumulative average, decoding over split keys, and a loss that computes its logits again."""
    read([fastops.nn.BatchNorm1d(8, momentum=None).to(device)(torch.randn(5, 8).to(device))])
    q, k, v = (torch.randn(1, length, 2, 64).to(device, torch.bfloat16) for length in (1, 700, 700))
    read([fastops.functional.flash_attention(q, k, v)])
    sample = Sample(Random(40, 64), Random(500, 64), Indices(40, limit=500), reduction="none", workspace_bytes=1 << 14)
    differentiate(fastops.functional.linear_cross_entropy, sample, torch.bfloat16, device)


def attention_variants(device):
    """Each size of the float32 kernels, a shared bias with dropout, and the pass that corrects delta."""
    attend = partial(differentiate, fastops.functional.flash_attention)
    for size in (32, 64, 128, 256):
        for tf32 in (False, True):
            attend(heads(1, 70, 90, 2, 1, size, causal=True), torch.float32, device, tf32=tf32)
    for size in (64, 128):
        attend(heads(2, 135, 150, 4, 1, size, attn_mask=Random(135, 150), dropout_p=0.1), torch.bfloat16, device)
    attend(heads(1, 3, 33000, 1, 1, 8), torch.float16, device)


def lora(device):
    for p in (0.0, 0.5):
        block, _, shapes = test_lora.BLOCKS["mlp"]
        tensors = test_lora.make(shapes, torch.bfloat16, device)
        outputs = as_tuple(block(*tensors, p=p))
        read([*outputs, *gradients(outputs, tensors, upstream_for(outputs))])


def float8(device):
    read(test_float8_kernels.call_every_op(device))


def fused_function(device):
    function = fastops.fuse(lambda x, y, b: torch.relu(x * y + b))
    for cols in (64, 67):
        inputs = [torch.randn(shape).to(device).requires_grad_() for shape in ((70, cols), (70, 1), (cols,))]
        y = function(*inputs)
        read([y, *torch.autograd.grad(y, inputs, torch.randn_like(y))])


def calls():
    for case in CASES:
        yield from case_calls(case)
    mlp = partial(differentiate, fastops.functional.mlp, matrix.two_layers((392,), 200, 264), torch.bfloat16)
    yield from (Call("mlp", mlp, plan=plan, may_store_by_tma=True) for plan in SM90_PLANS)
    yield Call("mlp", mlp, "sm80", "sm80,3,1")
    in_tf32 = partial(differentiate, *mlp.args[:2], torch.float32, tf32=True)
    yield from (Call("mlp in TF32", in_tf32, plan=plan, may_store_by_tma=True) for plan in TF32_PLANS)
    whole = {
        "one row": partial(differentiate, fastops.functional.linear, matrix.layer((1,), 75, 1096), torch.bfloat16),
        "rarer kernels": rarer_kernels,
        "Muon": compact_optimizers,
        "LoRA": lora,
        "attention variants": attention_variants,
        "GPT-2": partial(language_model, "gpt2", 0.0),
        "Llama with dropout": partial(language_model, "llama", 0.1),
        "GPT with experts": partial(language_model, "llama", 0.0, experts=4),
        "ResNet with SGD": partial(image_model, fastops.optim.SGD),
        "ResNet with RMSprop": partial(image_model, fastops.optim.RMSprop),
    }
    for name, function in whole.items():
        yield from (Call(name, function, path, may_store_by_tma=path == "sm90") for path in ("sm90", "sm80"))
    yield Call("Muon", compact_optimizers, "simt")
    for plan in ("wide,1,2", "ping_pong,1,2"):
        yield Call("Muon", compact_optimizers, plan=plan, may_store_by_tma=True)
    for path, plan in test_float8_kernels.PLANS:
        yield Call("FP8", float8, path, plan, may_store_by_tma=path == "sm90")
    for name, (op, _, sample) in test_experts.PROBLEMS.items():
        grouped = partial(differentiate, op, sample, torch.bfloat16)
        yield from (Call(f"experts, {name}", grouped, plan=plan, may_store_by_tma=True) for plan in test_experts.PLANS)
    yield Call("fuse", fused_function)
    yield Call("folded norms", lambda device: read(test_folded_norm.call_every_op(device)), may_store_by_tma=True)
