"""The FP8 family's kernels, one at a time."""

import pytest
import torch

from fastops.ops.layers.float8 import INTERVAL, quantize
from fastops.ops.matrix import float8_kernels as ops
from fastops.ops.rows.norm_kernels import layer_norm_forward, rms_norm_forward
from tests.ops.comparison import as_tuple, off_by_one, padded_rows, reversed_strides
from tests.ops.float8_reference import RECIPES, assert_same_product, distance, rounded

pytestmark = pytest.mark.float8

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# The path, and the plan.
PLANS = [("sm90", plan) for plan in ("wide,1,1", "wide,1,2", "wide,2,2", "ping_pong,1,1", "ping_pong,1,2", "")]
PLANS += [("sm80", "sm80,1,1"), ("sm80", "sm80,2,1")]


@pytest.fixture(params=PLANS, ids=lambda each: each[1] or "chosen")
def plan(request, monkeypatch):
    monkeypatch.setenv("FASTOPS_PATH", request.param[0])
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", request.param[1])


def uneven(rows, cols, device, dtype=torch.bfloat16, scale=1.0):
    """Its rows and columns differ in size, so that a scale from the wrong place shows."""
    x = torch.randn(rows, cols) * 2 ** torch.randn(rows, 1).clamp(-2, 2) * 2 ** torch.randn(cols).clamp(-2, 2)
    return (x * scale).to(device, dtype)


def operand(rows, cols, recipe, device, scale=1.0):
    return quantize(uneven(rows, cols, device, scale=scale), recipe == "rowwise", None, True, False)[0]


def assert_holds(operand, x, recipe):
    values, length = ops.dequantized(*operand).double(), x.shape[1]
    assert values.shape == (len(x), -(-length // 128) * 128)
    assert torch.equal(values[:, :length], rounded(x, recipe))
    assert not values[:, length:].any()


def scale_of(x):
    return quantize(x, False, None, True, False)[0].scales


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(256, 384), (1, 128), (21, 1), (130, 75), (0, 16), (16, 0)], ids=str)
def test_both_layouts_round_as_the_recipe_says(backend, recipe, dtype, shape):
    backend.must_launch = 0 not in shape
    for lay_out in (torch.clone, off_by_one, padded_rows, reversed_strides) if 0 not in shape else (torch.clone,):
        x = lay_out(uneven(*shape, backend.device, dtype))
        rows, columns, sums = quantize(x, recipe == "rowwise", None, True, True, torch.float32)
        assert_holds(rows, x, recipe)
        assert_holds(columns, x.T, recipe)
        torch.testing.assert_close(sums, x.double().sum(0).float(), atol=1e-4, rtol=1e-5)


def test_every_half_value_is_rounded_to_nearest_even(backend):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    x = x.where(x.abs() <= 448, 0).view(256, 256).to(backend.device)
    assert_holds(quantize(x, False, None, True, False)[0], x, "tensorwise")


@pytest.mark.parametrize(("amax", "scale"), [(448, 1), (450, 2), (224, 0.5), (0, 0), (2.0**-100, 2.0**-108)])
def test_a_scale_is_the_least_power_of_two_that_fits(backend, amax, scale):
    x = torch.zeros(300, 520, dtype=torch.bfloat16, device=backend.device)
    x[299, 519] = -amax
    assert scale_of(x).item() == scale
    rows, columns, _ = quantize(x, True, None, True, True)
    assert rows.scales.tolist() == [0] * 299 + [scale]
    assert columns.scales.tolist() == [0] * 519 + [scale]


def test_a_block_takes_several_tiles_of_a_large_matrix(backend):
    x = torch.zeros(128 * 600, 8, dtype=torch.bfloat16, device=backend.device)
    for row in (128 * 511, 128 * 599):
        x[row] = row
        assert scale_of(x).item() == 256
        x[row] = 0


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_is_not_hidden_by_saturation(backend, recipe, value):
    x = uneven(40, 64, backend.device, torch.float16)
    x[7, 9] = value
    rows = quantize(x, recipe == "rowwise", None, True, False)[0]
    y = ops.float8_linear(*rows, *operand(24, 64, recipe, backend.device), None, None, x.dtype, 0, None, None)
    assert y[7].isnan().all()
    assert recipe == "tensorwise" or y[8:].isfinite().all()


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("rows", "cols"), [(37, 1024), (600, 40), (5, 777)])
@pytest.mark.parametrize("stream", [None, torch.bfloat16, torch.float32], ids=str)
def test_the_norm_finds_the_scale_of_its_result(backend, centered, rows, cols, stream):
    x, dtype = uneven(rows, cols, backend.device), stream or torch.bfloat16
    weight, bias = uneven(2, cols, backend.device, dtype)
    arguments = (x, stream and uneven(rows, cols, backend.device, dtype), weight, bias if centered else None)
    arguments += (1e-5, "torch", torch.bfloat16)
    *results, scales = ops.float8_norm(*arguments, centered)
    torch.testing.assert_close(results, list((layer_norm_forward if centered else rms_norm_forward)(*arguments)))
    assert scales.max() == scale_of(results[0])
    assert_holds(quantize(results[0], False, scales, True, False)[0], results[0], "tensorwise")


def check_against_plain(op, *arguments):
    results, expected = op(*arguments), op.plain(*arguments)
    results, expected = [each if isinstance(each, tuple) else (each,) for each in (results, expected)]
    for place, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        assert (ours is None) == (theirs is None)
        if ours is not None and ours.shape == (1,):
            assert ours == scale_of(results[place - 1])
        elif ours is not None:
            assert_same_product(ours, theirs)


def each_product(m, n, k, recipe, dtype, device, rank=0):
    """Every op, with its arguments."""
    half = torch.bfloat16 if dtype == torch.float32 else dtype
    x, weight, up = [operand(rows, k, recipe, device, scale) for rows, scale in ((m, 1), (n, 0.02), (n, 0.05))]
    x2, matrix2, up2 = [uneven(rows, rank, device, half, 0.2) if rank else None for rows in (m, n, n)]
    operands, (bias, up_bias) = (*x, *weight, x2, matrix2, dtype), uneven(2, n, device, dtype)
    first, second = uneven(m, n, device, dtype), uneven(m, n, device, dtype)
    yield ops.float8_linear, *operands, 0, None, None
    yield ops.float8_linear, *operands, 128, bias, first
    yield ops.float8_linear_activation, *operands, bias, "gelu_tanh", True, True
    yield ops.float8_linear_gate, *operands, bias, "silu", True, True, *up, up2, up_bias
    yield ops.float8_linear_gate, *operands, None, "relu2", False, False, *up, up2, None
    yield ops.float8_linear_derivatives, *operands, 0, first, second, True
    yield ops.float8_linear_derivatives, *operands, 256, first, None, True
    for size in [each for each in (64, 128) if n % each == 0]:
        angles = torch.randn(1, m, size // 2, device=device)
        rope = (angles.cos(), angles.sin(), n // size - 1, size, False)
        yield ops.float8_linear_rope, x.values[None], *operands[1:], bias, *rope


def call_every_op(device, m=136, n=128, k=264):
    """Between them, the calls launch every kernel of the path and the plan. Gives their results."""
    if device != "cpu" and torch.cuda.get_device_capability() < (8, 9):
        return []
    x, results = uneven(m, k, device), []
    for recipe in RECIPES:
        rows, columns, sums = quantize(x, recipe == "rowwise", None, True, True, torch.float32)
        results += [sums, *[each.values.view(torch.uint8) for each in (rows, columns)]]
        for op, *arguments in each_product(m, n, k, recipe, torch.bfloat16, device, rank=8 * (recipe == "rowwise")):
            results += as_tuple(op(*arguments))
    total, moved = torch.zeros(k, k).to(device), columns.values.view(torch.uint8).T.contiguous().T.view(ops.E4M3)
    ops.float8_linear_accumulate(moved, columns.scales, *columns, None, None, total, INTERVAL)
    results += [total, *ops.float8_norm(x, None, x[0], None, 1e-5, "torch", x.dtype, False)]
    return [each for each in results if each is not None]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("rank", [0, 72])
def test_every_epilogue_on_every_plan(kernels, plan, recipe, rank):
    for product in each_product(264, 384, 300, recipe, torch.bfloat16, kernels.device, rank):
        check_against_plain(*product)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 200, 16), (21, 75, 130), (70, 1, 8), (9, 24, 0)], ids=str)
def test_thin_and_ragged_products(kernels, plan, dtype, shape):
    for recipe in RECIPES:
        for product in each_product(*shape, recipe, dtype, kernels.device, rank=8 * (shape[2] == 130)):
            check_against_plain(*product)


def test_a_block_that_takes_many_tiles(kernels, plan):
    m, n = (4200, 2176) if kernels.name == "cuda" else (650, 520)
    for product in list(each_product(m, n, 128, "tensorwise", torch.float16, kernels.device, rank=64))[1:4:2]:
        check_against_plain(*product)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [136, 75])
def test_accumulation(kernels, plan, dtype, n):
    operands = (*operand(140, 256, "rowwise", kernels.device), *operand(n, 256, "rowwise", kernels.device), None, None)
    total = uneven(140, n, kernels.device, dtype, 30)
    expected = total + ops.float8_linear.plain(*operands, torch.float32, 0, None, None)
    ops.float8_linear_accumulate(*operands, total, INTERVAL)
    assert_same_product(total, expected)


@pytest.mark.parametrize("path", ["sm90", "sm80"])
def test_promotion_keeps_a_long_sum_exact(kernels, monkeypatch, path):
    """Its terms have one sign, so the tensor cores' truncation adds up, in proportion to the interval."""
    monkeypatch.setenv("FASTOPS_PATH", path)
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", "wide,1,1")
    x, weight = [quantize(torch.rand(rows, 16384).to(kernels.device), False, None, True, False)[0] for rows in (72, 8)]
    arguments = (*x, *weight, None, None, torch.float32)
    exact = ops.dequantized(*x).double() @ ops.dequantized(*weight).double().T
    promoted, fast = [distance(ops.float8_linear(*arguments, each, None, None), exact) for each in (INTERVAL, 0)]
    assert promoted < 2**-7
    if path == "sm90" and (kernels.name == "emulator" or torch.cuda.get_device_capability() == (9, 0)):
        assert fast > 8 * promoted


def test_values_in_another_layout(kernels):
    x, weight = operand(40, 200, "rowwise", kernels.device), operand(24, 200, "rowwise", kernels.device)
    rest = (None, None, torch.float32, 0, None, None)
    moved = [each.view(torch.uint8).T.contiguous().T.view(each.dtype) for each in (x.values, weight.values)]
    y = ops.float8_linear(moved[0], x.scales, moved[1], weight.scales, *rest)
    assert torch.equal(y, ops.float8_linear(*x, *weight, *rest))


@pytest.mark.emulator
@pytest.mark.parametrize("kernels", ["emulator"], indirect=True)
def test_the_cards_with_and_without_fp8(kernels, monkeypatch):
    for card in ("89,100", "120,100", "100,228"):
        monkeypatch.setenv("FASTOPS_EMULATED_GPU", card)
        check_against_plain(*next(each_product(130, 136, 520, "tensorwise", torch.bfloat16, "cpu")))
    monkeypatch.setenv("FASTOPS_EMULATED_GPU", "86,100")
    with pytest.raises(RuntimeError, match=r"FP8 needs a GPU of compute capability 8.9 or later, and this one has 8.6"):
        scale_of(torch.ones(4, 4))


def test_operands_that_do_not_fit_are_refused(kernels):
    x, weight = operand(8, 128, "rowwise", kernels.device), operand(16, 128, "rowwise", kernels.device)
    rest = (None, None, torch.float32, 0, None, None)
    for operands in (
        (*x, *operand(16, 256, "rowwise", kernels.device)),
        (x.values, weight.scales, *weight),
        (x.values.float(), x.scales, *weight),
        (x.values[:, :64], x.scales, weight.values[:, :64], weight.scales),
    ):
        with pytest.raises(ValueError, match="float8_linear: expected"):
            ops.float8_linear(*operands, *rest)
