"""Inputs on which kernels tend to go wrong silently, each with its right value."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.ops.comparison import DTYPES, assert_matches_reference, dtype_name


def test_activations_on_halves_of_one_projection(backend):
    gate, up = torch.randn(2, 7, 256, dtype=torch.bfloat16, device=backend.device).chunk(2, -1)
    for activation, half in itertools.product((F.gelu, F.silu), (gate, up)):
        assert torch.equal(activation(half), activation(half.contiguous()))
    assert torch.equal(F.swiglu(gate, up), F.swiglu(gate.contiguous(), up.contiguous()))


def test_float32_output_of_an_activated_layer_is_unrounded(backend):
    x, weight = torch.randn(2, 24, 32, device=backend.device).bfloat16()
    exact = T.silu(x.double() @ weight.double().T)
    torch.testing.assert_close(F.linear(x, weight, activation="silu", out_dtype=torch.float32), exact.float())


def test_arguments_that_torch_also_takes(device):
    x, label = torch.randn(5, device=device), torch.tensor([2], device=device)
    torch.testing.assert_close(F.softmax(x, np.int64(0)), x.softmax(0))
    torch.testing.assert_close(F.mse_loss(x, -x, reduce=0), 4 * x**2)
    torch.testing.assert_close(F.mse_loss(x, -x, size_average=0), 4 * x.square().sum())
    for reduction in ("mean", "none"):
        torch.testing.assert_close(*(each.cross_entropy(x, label, reduction=reduction) for each in (F, T)))
        torch.testing.assert_close(*(each.nll_loss(x, label, reduction=reduction) for each in (F, T)))


def test_an_infinite_softcap_is_refused(device):
    with pytest.raises(ValueError, match="softcap is inf"):
        F.cross_entropy(torch.randn(2, 5, device=device), torch.arange(2, device=device), softcap=math.inf)


def test_elementwise_ops_keep_channels_last(backend):
    x = torch.randn(2, 8, 3, 5, device=backend.device).to(memory_format=torch.channels_last)
    assert F.gelu(x).stride() == F.add(x, x[0, :, :1, :1]).stride() == F.cast(x, torch.half).stride() == x.stride()


def test_residual_branch_keeps_its_gradient(backend):
    def block(norm):
        return lambda x: 2 * x + norm(2 * x, (64,))

    assert_matches_reference(
        block(F.rms_norm), block(T.rms_norm), [torch.randn(4, 64, device=backend.device, requires_grad=True)]
    )


def test_logits_serve_a_second_term_of_the_loss(backend):
    target = torch.randint(101, (8,), device=backend.device)

    def loss(ops):
        return lambda logits: logits.square().mean() + ops.cross_entropy(logits, target)

    assert_matches_reference(loss(F), loss(T), [torch.randn(8, 101, device=backend.device, requires_grad=True)])


@pytest.mark.parametrize(("name", "parameters"), [("rms_norm", 1), ("layer_norm", 2)])
def test_a_norm_gives_every_combination_of_gradients(backend, name, parameters):
    tensors = [torch.randn(shape, device=backend.device) for shape in ((4, 64), *[(64,)] * parameters)]

    def norm(ops):
        return lambda x, *rest: getattr(ops, name)(x, (64,), *rest, eps=1e-5)

    for wanted in filter(any, itertools.product([False, True], repeat=len(tensors))):
        assert_matches_reference(norm(F), norm(T), [x.requires_grad_(w) for x, w in zip(tensors, wanted, strict=True)])


@pytest.mark.parametrize("used", [0, 1])
def test_fused_add_with_one_output_unused(backend, used):
    tensors = [
        torch.randn(4, 64, device=backend.device, dtype=dtype, requires_grad=True)
        for dtype in (torch.bfloat16, torch.float32)
    ]
    assert_matches_reference(
        lambda x, r: F.add_rms_norm(x, r, (64,), eps=1e-5)[used],
        lambda x, r: (T.rms_norm(x + r, (64,), eps=1e-5), x + r)[used],
        tensors,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_rms_norm_default_epsilon(backend, dtype):
    x = torch.full((2, 8), 1e-3, dtype=dtype, device=backend.device)
    torch.testing.assert_close(F.rms_norm(x, (8,)), T.rms_norm(x, (8,)))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_softmax_of_zeros_at_every_width(kernels, dtype):
    widths = [*range(1, 4101), 50257, 65537] if kernels.name == "cuda" else [*range(1, 70), 1023, 1024, 1032, 4100]
    rows = [F.softmax(torch.zeros(2, width, dtype=dtype, device=kernels.device), -1).flatten() for width in widths]
    expected = torch.cat([torch.full((2 * width,), 1 / width, dtype=dtype) for width in widths])
    torch.testing.assert_close(torch.cat(rows).cpu(), expected, atol=0, rtol=torch.finfo(dtype).eps)


def test_softmax_of_a_masked_row_stays_nan(backend):
    x = torch.tensor([[-math.inf] * 4, [-math.inf, 0, -math.inf, 0]], device=backend.device)
    torch.testing.assert_close(F.softmax(x, -1), x.softmax(-1), equal_nan=True)


def test_a_large_common_offset_keeps_the_fraction(backend):
    logits, target = (torch.full((2, 4), 1e7, device=backend.device), torch.tensor([0, 3], device=backend.device))
    assert F.cross_entropy(logits, target).item() == pytest.approx(math.log(4))
    assert F.log_softmax(logits, -1)[0, 0].item() == pytest.approx(-math.log(4))


def test_cross_entropy_when_the_leading_logits_are_masked(backend):
    logits = torch.full((1, 70000), -math.inf, device=backend.device)
    logits[0, 69000] = 2
    loss = F.cross_entropy(logits.requires_grad_(), torch.tensor([69000], device=backend.device))
    loss.backward()
    assert loss == 0 and logits.grad.eq(0).all()


@pytest.mark.parametrize(("reduction", "expected"), [("mean", math.nan), ("sum", 0)])
def test_every_label_ignored(backend, reduction, expected):
    x, weight = (torch.randn(rows, 16, device=backend.device, requires_grad=True) for rows in (8, 16))
    target = torch.full((8,), -100, device=backend.device)
    for loss in (
        F.linear_cross_entropy(x, weight, target, reduction=reduction),
        F.cross_entropy(x, target, reduction=reduction),
        F.nll_loss(x, target, reduction=reduction),
    ):
        assert loss.item() == pytest.approx(expected, nan_ok=True)
        loss.backward()
        assert x.grad.eq(0).all() and weight.grad.eq(0).all()


def test_one_whole_chunk_ignored(backend):
    x, weight = (torch.randn(rows, 16, device=backend.device, requires_grad=True) for rows in (12, 32))
    target = torch.tensor([-100] * 4 + list(range(8)), device=backend.device)
    assert_matches_reference(
        lambda x, w: F.linear_cross_entropy(x, w, target, workspace_bytes=4 * 32 * 4),
        lambda x, w: T.cross_entropy(x @ w.T, target),
        [x, weight],
    )


def test_weight_gradient_error_does_not_grow_with_the_chunk_count(device):
    x = torch.randn(8192, 64, dtype=torch.bfloat16, device=device)
    weight = torch.randn(512, 64, device=device).div(8).bfloat16().requires_grad_()
    target = torch.randint(512, (8192,), device=device)
    (exact,) = torch.autograd.grad(T.cross_entropy(x.double() @ (wide := weight.double()).T, target), wide)

    def error(rows):
        loss = F.linear_cross_entropy(x, weight, target, workspace_bytes=rows * 512 * 2)
        return (torch.autograd.grad(loss, weight)[0] - exact).norm()

    assert error(8) < 1.1 * error(8192)


def test_float16_loss_scaling_reaches_small_probabilities(gpu):
    x, weight = (torch.randn(rows, 64, device="cuda").div(8).half().requires_grad_() for rows in (4096, 32000))
    target = torch.randint(100, (4096,), device="cuda")
    with torch.autocast("cuda", torch.float16):
        (ours,) = torch.autograd.grad(F.linear_cross_entropy(x, weight, target) * 65536, weight)
    (exact,) = torch.autograd.grad(T.cross_entropy(x.double() @ (wide := weight.double()).T, target) * 65536, wide)
    assert (ours - exact)[100:].norm() < 0.01 * exact[100:].norm()  # rows that are never the target


def test_fused_loss_keeps_within_its_workspace(gpu):
    x, weight = (
        torch.randn(rows, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True) for rows in (16384, 32768)
    )
    target = torch.randint(32768, (16384,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    F.linear_cross_entropy(x, weight, target, workspace_bytes=32 << 20).backward()
    assert torch.cuda.max_memory_allocated() - before < 64 << 20  # All the logits would take 1024 MiB.


@pytest.mark.parametrize(("padding_idx", "expected"), [(None, 4096), (3, 0)])
def test_a_frequent_id_keeps_every_contribution(backend, padding_idx, expected):
    table = torch.zeros(8, 64, dtype=torch.bfloat16, device=backend.device, requires_grad=True)
    F.embedding(torch.full((4096,), 3, device=backend.device), table, padding_idx).sum().backward()
    assert table.grad[3].eq(expected).all() and table.grad.float().sum() == 64 * expected


def test_the_gradient_of_frequent_ids_repeats_bit_for_bit(gpu):
    table = torch.randn(8, 64, device="cuda", requires_grad=True)  # float32, so no rounding hides the order of a sum
    rows = F.embedding(torch.randint(8, (4, 1024), device="cuda"), table)
    grad = torch.randn_like(rows)
    first, *repeats = (torch.autograd.grad(rows, table, grad, retain_graph=True)[0] for _ in range(50))
    assert all(torch.equal(repeat, first) for repeat in repeats)


BAD_INDEX_CALLS = [
    "F.embedding(torch.tensor([0, 5], device=device), x)",
    "F.embedding(torch.tensor([-1], device=device), x)",
    "F.cross_entropy(x, torch.tensor([0, 1, 2, 3, 8], device=device))",
    "F.nll_loss(x, torch.tensor([0, 1, 2, 3, 8], device=device), reduction='none')",
    "F.linear_cross_entropy(x, x, torch.tensor([0, 1, 2, 3, -1], device=device))",
    "F.linear_cross_entropy(x.bfloat16(), x.bfloat16(), torch.tensor([0, 1, 2, 3, 5], device=device))",
    "F.flash_attention(*[x.view(1, 5, 1, 8)] * 3, cu_seqlens=torch.tensor([0, 6], device=device))",
    "F.flash_attention(*[x.view(1, 5, 1, 8)] * 3, cu_seqlens=torch.tensor([0, 3, 2, 5], device=device))",
    "F.flash_attention(*[x.view(1, 5, 1, 8)] * 3, key_lengths=torch.tensor([6], device=device))",
    "F.flash_attention(*[x.new_ones(1, n, 1, 8).half() for n in (1, 200, 200)], key_lengths=(x[0, :1] * 201).int())",
    "cache = nn.KVCache(9); [cache.append(*[x.view(1, 5, 1, 8)] * 2) for _ in range(2)]; cache.keys",
]


@pytest.mark.parametrize("call", BAD_INDEX_CALLS)
def test_an_index_out_of_range_is_never_silent(backend, call):
    program = (
        f"import torch; from fastops import nn, functional as F; device = {backend.device!r}; "
        f"x = torch.ones(5, 8, device=device); {call}.cpu()"
    )
    if backend.name == "cuda":  # A trap leaves the process's CUDA context unusable.
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert result.returncode != 0 and "out of range" in result.stdout + result.stderr
    else:
        with pytest.raises((IndexError, RuntimeError), match=r"out of range|trap"):
            exec(program, {})


def test_running_out_of_memory_raises_torch_s_error(gpu):
    one = torch.ones(1, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        F.gelu(one.expand(1 << 42))
    assert F.add(one, one) == 2
