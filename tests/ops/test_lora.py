"""Layers and blocks with adapters, on the real kernels, against LoRA written out."""

from itertools import accumulate

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F
from fastops.ops.blocks import normed_mlp, normed_qkv
from fastops.ops.core.layer import Adapted, Parameters
from fastops.ops.layers import linear, norm
from fastops.ops.layers.linear_rope import Rope
from fastops.ops.layers.projections import projections
from fastops.ops.matrix.lora_kernels import lora_backward, lora_pack, lora_wgrad
from tests import emulator
from tests.cases.spec import Random
from tests.ops.comparison import DTYPES, assert_matches_reference, dtype_name, off_by_one, reversed_strides, saved_in
from tests.tolerance import assert_as_accurate

WIDTH, SCALES, RANKS = 64, (2.0, 0.5, 1.0), (4, 16, 9)


def make(shapes, dtype, device, has_wide_adapters=False):
    """The input, and each layer's frozen weight, a and b."""
    recipes = [Random(2, 20, WIDTH)]
    for (rows, cols), rank in zip(shapes, RANKS, strict=False):
        adapter = [
            Random(*shape, scale=shape[1] ** -0.5, wide=has_wide_adapters) for shape in ((rank, cols), (rows, rank))
        ]
        recipes += [Random(rows, cols, scale=cols**-0.5, constant=True), *adapter]
    return [recipe.make(dtype, device) for recipe in recipes]


def seed_for(x, place, p):
    return torch.tensor([7 + place], device=x.device) if p else None


def ours(tensors, p):
    return [
        Adapted(tensors[3 * i], None, *tensors[3 * i + 1 : 3 * i + 3], SCALES[i], seed_for(tensors[0], i, p), p)
        for i in range(len(tensors) // 3)
    ]


def written_out(x, tensors, place, p):
    weight, a, b = tensors[3 * place : 3 * place + 3]
    kept = F.dropout(torch.ones_like(x), p, seed=seed_for(x, place, p)) if p else 1
    return (T.linear(x, weight) + SCALES[place] * T.linear(T.linear((x * kept).to(a.dtype), a), b)).to(x.dtype)


def qkv(x, *tensors, p):
    gain = Parameters(torch.ones_like(x[0, 0]))
    options = normed_qkv.Options(norm.Options(False, 1e-5, "torch", x.dtype), Rope(), False)
    return normed_qkv.normed_qkv.adapted(x, None, normed_qkv.Weights(gain, *ours(tensors, p)), options)[0]


def qkv_reference(x, *tensors, p):
    return torch.cat([written_out(T.rms_norm(x, (WIDTH,), eps=1e-5), tensors, i, p) for i in range(3)], -1)


def mlp(x, *tensors, p):
    gain, options = Parameters(torch.ones_like(x[0, 0])), norm.Options(False, 1e-5, "torch", x.dtype)
    return normed_mlp.normed_mlp.adapted(
        x, None, normed_mlp.Weights(gain, *ours(tensors, p)), normed_mlp.Options(options, "silu")
    )


def mlp_reference(x, *tensors, p):
    gate, up = [written_out(T.rms_norm(x, (WIDTH,), eps=1e-5), tensors, i, p) for i in range(2)]
    return x + written_out(T.silu(gate) * up, tensors, 2, p)


def apart(x, *tensors, p):
    *results, alias = projections.adapted(x, None, tuple(ours(tensors, p)), None)
    return *results, 2 * alias


def apart_reference(x, *tensors, p):
    return *[written_out(x, tensors, i, p) for i in range(2)], 2 * x


BLOCKS = {
    "qkv": (qkv, qkv_reference, [(64, WIDTH), (24, WIDTH), (24, WIDTH)]),
    "mlp": (mlp, mlp_reference, [(96, WIDTH), (96, WIDTH), (WIDTH, 96)]),
    "projections": (apart, apart_reference, [(40, WIDTH), (13, WIDTH)]),
}


def check(name, dtype, device, p=0.0, **options):
    op, reference, shapes = BLOCKS[name]
    assert_matches_reference(
        lambda *x: op(*x, p=p), lambda *x: reference(*x, p=p), make(shapes, dtype, device, **options)
    )


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("p", [0.0, 0.5])
def test_values_and_gradients(backend, name, dtype, p):
    check(name, dtype, backend.device, p)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("path", ["sm90", "sm80"])
def test_float32_adapters_on_a_bfloat16_base(kernels, name, path, monkeypatch):
    """They are multiplied in the base's dtype, as PEFT's are under autocast, and get float32 gradients."""
    monkeypatch.setenv("FASTOPS_PATH", path)
    with torch.autocast(kernels.device, torch.bfloat16):
        check(name, torch.bfloat16, kernels.device, has_wide_adapters=True)


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_saved_tensors_may_come_back_in_another_layout(kernels, p):
    """Not for the reference, since torch's own RMSNorm on a GPU need not heed the strides of what it saved."""
    op, reference, shapes = BLOCKS["mlp"]

    def moved(*tensors):
        with saved_in(reversed_strides):
            return op(*tensors, p=p)

    assert_matches_reference(moved, lambda *x: reference(*x, p=p), make(shapes, torch.bfloat16, kernels.device))


def test_an_adapter_adds_two_launches_to_forward(kernels):
    if kernels.name != "emulator":
        pytest.skip("only the emulator counts launches")
    x, *tensors = make([(128, WIDTH)], torch.bfloat16, "cpu")
    before = emulator.launches()
    linear.linear.adapted(x, None, ours(tensors, 0.0)[0], linear.Options(x.dtype))
    assert emulator.launches() - before == 3


@pytest.mark.parametrize("path", ["sm90", "simt"])
@pytest.mark.parametrize("lay_out", [torch.clone, off_by_one, reversed_strides])
@pytest.mark.parametrize(
    ("rows", "cols", "ranks"),
    [
        (1, [8], [1]),
        (0, [16], [4]),
        (333, [520, 256, 40], [16, 9, 3]),
        (700, [264, 24], [32, 20]),
        (161, [600], [17]),
        (70, [64, 64], [8, 40]),
        (70, [20, 28], [8, 8]),
        (33, [8] * 5, [2] * 5),
    ],
)
def test_the_products_of_backward(kernels, monkeypatch, path, lay_out, rows, cols, ranks):
    """Several tiles each way with ragged edges, and each reason for the GEMM to take over."""
    monkeypatch.setenv("FASTOPS_PATH", path)
    dtype = torch.float16 if rows % 2 else torch.bfloat16

    def random(*shape):
        return torch.randn(shape).to(kernels.device, dtype)

    def assert_right(op, *arguments):
        widened = [each.double() if torch.is_tensor(each) else each for each in arguments]
        for mine, exact in zip(op(*arguments), op.body(*widened), strict=True):
            assert_as_accurate(mine, exact.to(dtype), exact)

    a, b = [random(rank, cols[0]) for rank in ranks], [random(*shape) for shape in zip(cols, ranks, strict=True)]
    first_ranks = [0, *accumulate(-(-rank // 8) * 8 for rank in ranks[:-1])]
    places = [[1.5 + i for i in range(len(b))], [0, *accumulate(cols[:-1])], first_ranks]
    packed_b = lay_out(lora_pack(a, b, *places, sum(cols), 64, dtype)[1])
    low, grad = lay_out(random(rows, 64)), random(rows, sum(cols))
    for operands in [(grad, packed_b, low), (lay_out(grad), packed_b, None), (grad, None, low)]:
        assert_right(lora_backward, *operands, b, *places, False)
    for own in (slice(None), slice(-1, None)):
        assert_right(lora_wgrad, grad[:, : cols[0]], low, a[own], first_ranks[own], False)
