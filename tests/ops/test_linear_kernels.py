"""The linear layer's kernels, called directly, against their plain bodies in float64."""

import itertools

import pytest
import torch

from fastops.ops.matrix import linear_kernels as ops
from fastops.ops.matrix.gemm import gemm_into
from tests import emulator
from tests.ops.comparison import off_by_one, padded_rows, reversed_strides
from tests.tolerance import assert_as_accurate

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
PATHS = ["sm90", "sm80", "simt"]
SM90_TILES = ["wide", "ping_pong", "square", "medium", "thin"]
PLANS = [f"{tile},1,1" for tile in (*SM90_TILES, "sm80", "simt")] + ["wide,1,2", "medium,2,2", "sm80,2,1", "simt,2,1"]


@pytest.fixture
def random(kernels):
    return lambda *shape, dtype=BF16: torch.randn(shape).to(kernels.device, dtype)


@pytest.fixture(params=PLANS)
def plan(request, monkeypatch):
    tile = request.param.split(",")[0]
    monkeypatch.setenv("FASTOPS_PATH", tile if tile in PATHS else "sm90")
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", request.param)
    return request.param


@pytest.fixture
def launches_of(kernels):
    if kernels.name != "emulator":
        pytest.skip("only the emulator counts launches")

    def count(op, *arguments):
        before = emulator.launches()
        op(*arguments)
        return emulator.launches() - before

    return count


def check(op, *arguments):
    """The peer is the plain body, rounded once."""

    def copies(dtype=None):
        return [x.to("cpu", dtype, copy=True) if isinstance(x, torch.Tensor) else x for x in arguments]

    def results(function, given):
        returned = function(*given)
        mutated = given[:1] if op is ops.linear_backward_accumulate else []
        return [*mutated, *(returned if isinstance(returned, tuple) else [returned])]

    expected, peers, exacts = results(op.allocate, copies()), results(op.body, copies()), results(op.body, copies(F64))
    for index, (ours, like, peer, exact) in enumerate(
        zip(results(op, arguments), expected, peers, exacts, strict=True)
    ):
        assert (ours is None) == (like is None)
        if ours is not None:
            assert (ours.dtype, ours.shape) == (like.dtype, like.shape) and ours.is_contiguous()
            assert_as_accurate(ours, peer.to(ours.dtype), exact, what=f"result {index}")


@pytest.mark.parametrize("lay_out", [torch.clone, off_by_one, padded_rows, reversed_strides])
@pytest.mark.parametrize("sizes", [(35, 72, 40), (9, 13, 21), (0, 8, 8), (4, 0, 8), (4, 8, 0)], ids=str)
def test_any_size_and_layout(kernels, random, sizes, lay_out):
    length, n, k = sizes

    def new(*shape, dtype=BF16):
        return lay_out(random(*shape, dtype=dtype)) if all(shape) else random(*shape, dtype=dtype)

    x, matrix, bias, grad = new(2, length, k), new(n, k), new(n, dtype=F32), new(2, length, n)
    kernels.must_launch = n > 0
    check(ops.linear_forward, x, matrix, bias, None, BF16, False)
    check(ops.linear_forward, x, matrix, None, new(2, length, n, dtype=F32), F32, False)
    for save in (False, True):
        check(ops.linear_activation_forward, x, matrix, bias, "gelu", save, False)
        check(ops.linear_gate_forward, x, matrix, bias, new(n, k), new(n), "silu", save, False)
    like_x = new(2, length, k)
    for extras in [(None, None, None), (like_x, None, None), (like_x, x, None), (None, None, like_x)]:
        check(ops.linear_backward, grad, x, F32, BF16, matrix, *extras, False)
    check(ops.linear_backward_accumulate, random(n, k), grad, x, None, F32, matrix, None, None, None, False)
    check(ops.linear_wgrad_pair, grad, x, F32, None, x, None, None, F32, False)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_step_on_every_tile(random, plan, dtype):
    def new(*shape):
        return random(*shape, dtype=dtype)

    m, n, k = 150, 264, 136
    x, matrix, up, bias, grad = new(m, k), new(n, k), new(n, k), new(n), new(m, n)
    check(ops.linear_forward, x, matrix, bias, grad, dtype, False)
    check(ops.linear_activation_forward, x, matrix, bias, "gelu_tanh", True, False)
    for gate_bias, up_bias in [(bias, new(n)), (None, bias.float()), (bias, None)]:
        check(ops.linear_gate_forward, x, matrix, gate_bias, up, up_bias, "silu", True, False)
    for derivatives in [(x, None), (x, new(m, k))]:
        check(ops.linear_backward, grad, None, None, None, matrix, *derivatives, None, False)


@pytest.mark.parametrize("rows", [1, 16])
def test_every_step_on_a_few_rows(random, rows):
    x, matrix, up, bias = random(rows, 520), random(44, 520), random(44, 520), random(44)
    check(ops.linear_forward, x, matrix, bias, random(rows, 44), BF16, False)
    check(ops.linear_activation_forward, x, matrix, bias, "gelu", True, False)
    check(ops.linear_gate_forward, x, matrix, bias, up, random(44), "silu", True, False)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("width", [136, 131])
def test_accumulation_on_every_tile(random, plan, width, dtype):
    grad, x, matrix = random(130, 200), random(130, width), random(200, width)
    total = random(200, width, dtype=dtype)
    check(ops.linear_backward_accumulate, total, grad, x, None, F32, matrix, None, None, None, False)


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_accumulation_touches_nothing_beside_its_output(kernels, plan, dtype):
    """Small integers add up exactly."""
    operands = BF16 if dtype == F32 else dtype
    a, b, whole = (torch.randint(-1, 2, shape).to(kernels.device) for shape in ((70, 136), (136, 44), (72, 64)))
    out = whole.to(dtype)
    gemm_into(out[1:71, 8:52], a.to(operands), b.to(operands), None, True, False)
    expected = whole.double()
    expected[1:71, 8:52] += a.double() @ b.double()
    assert torch.equal(out.double(), expected)


def rope_arguments(random, batch, length, width, head_size, pairs, interleaved, dtype=BF16, table_dtype=F32):
    """Two of three heads are rotated. The tables are slices, as those of transformers are."""
    x, matrix = random(batch, length, width, dtype=dtype), random(3 * head_size, width, dtype=dtype)
    cos, sin = (random(batch, length + 1, 2 * pairs, dtype=table_dtype)[:, 1:, :pairs] for _ in range(2))
    return x, matrix, random(3 * head_size, dtype=dtype), cos, sin, 2, head_size, interleaved, False


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("head", [(64, 32), (128, 64), (128, 32), (256, 64), (80, 40), (22, 5)], ids=str)
def test_rope_on_every_tile(random, plan, head, interleaved):
    for dtypes in [(BF16, F32), (F16, F16)]:
        check(ops.linear_rope_forward, *rope_arguments(random, 2, 75, 72, *head, interleaved, *dtypes))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("head", [(64, 32), (128, 64), (96, 24), (22, 5)], ids=str)
@pytest.mark.parametrize("tokens", [(1, 1), (5, 3)], ids=str)
def test_rope_on_a_few_rows(random, tokens, head, interleaved):
    check(ops.linear_rope_forward, *rope_arguments(random, *tokens, 520, *head, interleaved))


@pytest.mark.parametrize("lay_out", [off_by_one, padded_rows, reversed_strides])
def test_rope_with_any_tables(random, lay_out):
    x, matrix, _, cos, sin, *rest = rope_arguments(random, 2, 20, 40, 64, 32, False)
    for tables in [(lay_out(cos), lay_out(sin)), (lay_out(cos[:1]), sin[:1]), (cos.half(), sin), (cos.half(),) * 2]:
        check(ops.linear_rope_forward, x, matrix, None, *tables, *rest)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_rope_in_the_exact_types(random, dtype):
    check(ops.linear_rope_forward, *rope_arguments(random, 2, 9, 40, 64, 32, False, dtype, dtype))


@pytest.mark.parametrize("head_size", [64, 128])
def test_rope_in_tf32(kernels, head_size):
    """Small integers are exact in it."""

    def integers(*shape, dtype):
        return torch.randint(-3, 4, shape).to(kernels.device, dtype)

    *arguments, _ = rope_arguments(integers, 2, 40, 72, head_size, head_size // 2, False, F32)
    check(ops.linear_rope_forward, *arguments, True)


@pytest.mark.parametrize("path", ["sm90", "sm80"])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("sizes", [(1, 1, 512), (2, 80, 64)], ids=str)
def test_rope_takes_one_launch(random, launches_of, monkeypatch, path, head_size, sizes):
    monkeypatch.setenv("FASTOPS_PATH", path)
    assert launches_of(ops.linear_rope_forward, *rope_arguments(random, *sizes, head_size, head_size // 2, False)) == 1


@pytest.mark.parametrize("path", PATHS)
def test_a_short_bias_gradient_takes_no_launch_of_its_own(random, launches_of, monkeypatch, path):
    monkeypatch.setenv("FASTOPS_PATH", path)
    grad, x, matrix = random(64, 64), random(64, 136), random(64, 136)
    assert launches_of(ops.linear_backward, grad, x, F32, F32, matrix, None, None, None, False) == 2


def test_two_products_that_fit_one_wave_take_one_launch(random, launches_of):
    grad, x, matrix = random(64, 64), random(64, 128), random(64, 128)
    assert launches_of(ops.linear_backward, grad, x, F32, F32, matrix, x, None, None, False) == 1
    assert launches_of(ops.linear_wgrad_pair, grad, x, F32, F32, x, grad, F32, F32, False) == 1


@pytest.mark.parametrize("forced", ["", "thin,2,1"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64, 128), (130, 40, 56), (40, 136, 24), (33, 21, 70)], ids=str)
def test_two_products_in_one_launch(random, monkeypatch, sizes, dtype, forced):
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", forced)
    m, n, k = sizes
    grad, x, matrix, like_x = (random(*shape, dtype=dtype) for shape in ((m, n), (m, k), (n, k), (m, k)))
    for extras in [(None, None, None), (like_x, None, None), (like_x, x, None), (None, None, like_x)]:
        check(ops.linear_backward, grad, x, F32, dtype, matrix, *extras, False)
    check(ops.linear_backward_accumulate, random(n, k, dtype=F32), grad, x, None, F32, matrix, *[None] * 3, False)
    check(ops.linear_wgrad_pair, grad, x, dtype, F32, like_x, x, F32, F32, False)
    check(ops.linear_wgrad_pair, grad, x, F32, None, x.half(), grad.half(), F32, None, False)


@pytest.mark.parametrize("tokens", [512, 520])
def test_the_bias_gradient_from_one_tile_or_from_several(random, plan, tokens):
    grad, x = random(tokens, 77), random(tokens, 264)
    for dtype in (F32, BF16):
        check(ops.linear_backward, grad, x, BF16, dtype, None, None, None, None, False)


def test_a_cached_plan_serves_only_its_own_problem(random):
    """The sizes stay, while the steps, the layouts and the fit of the tables change."""
    for rows in (8, 150):
        x, matrix, bias, cos, sin, *rest = rope_arguments(random, 1, rows, 512, 64, 32, False)
        check(ops.linear_forward, x, matrix, bias, None, BF16, False)
        check(ops.linear_forward, x, reversed_strides(matrix), bias, None, BF16, False)
        check(ops.linear_gate_forward, x, matrix, bias, matrix, None, "silu", True, False)
        check(ops.linear_rope_forward, x, matrix, bias, cos, sin, *rest)
        check(ops.linear_rope_forward, x, matrix, bias, cos[..., :5], sin[..., :5], *rest)


def test_a_forced_plan_overrides_the_cache(random, launches_of, monkeypatch):
    arguments = (random(32, 128), random(32, 128), None, None, BF16, False)
    for plan, launches in [("", 1), ("thin,2,1", 2), ("", 1)]:
        monkeypatch.setenv("FASTOPS_GEMM_PLAN", plan)
        assert launches_of(ops.linear_forward, *arguments) == launches


def test_rope_refuses_tables_and_heads_that_do_not_fit(kernels, random):
    kernels.must_launch = False
    x, matrix, _, cos, sin, *_ = rope_arguments(random, 2, 4, 8, 16, 8, False)
    for tables, heads, head_size in [
        ((cos[:, 1:], sin[:, 1:]), 2, 16),
        ((cos, sin[:1]), 2, 16),
        ((cos, sin), 4, 16),
        ((cos, sin), 2, 12),
        ((cos, sin), 2, 20),
        ((cos.double(), sin.double()), 2, 16),
    ]:
        with pytest.raises(ValueError, match="linear_rope_forward: expected"):
            ops.linear_rope_forward(x, matrix, None, *tables, heads, head_size, False, False)


@pytest.mark.parametrize("path", PATHS)
def test_only_the_wanted_gradients(random, monkeypatch, path):
    monkeypatch.setenv("FASTOPS_PATH", path)
    grad, x, matrix = random(70, 24), random(70, 40), random(24, 40)
    for weight, bias_dtype, given in itertools.product([(None, None), (x, BF16)], [None, F32], [None, matrix]):
        check(ops.linear_backward, grad, *weight, bias_dtype, given, None, None, None, False)


def test_a_total_that_cannot_take_the_gradient_is_refused(kernels, random):
    kernels.must_launch = False
    grad, x = random(8, 16), random(8, 24)
    for total in (random(24, 16).T, random(16, 16), random(16, 24, dtype=F16)):
        with pytest.raises(ValueError, match="linear_backward_accumulate: expected"):
            ops.linear_backward_accumulate(total, grad, x, *[None] * 6, False)
