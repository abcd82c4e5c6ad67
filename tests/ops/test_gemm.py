"""The GEMM family: every tile, split and cluster, and a seeded sweep of shapes, layouts and epilogues."""

import contextlib
import random
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastops import functional as F
from fastops.ops.matrix.linear_kernels import linear_backward, linear_wgrad_pair
from tests.cases import matrix
from tests.cases.spec import Random
from tests.ops.comparison import (
    HALF_DTYPES,
    LAYOUTS,
    assert_matches_reference,
    off_by_one,
    padded_rows,
    reversed_strides,
)

SM90_TILES = ["wide", "ping_pong", "square", "medium", "thin"]
SM90_PLANS = [f"{tile},{splits},{cluster}" for tile in SM90_TILES for splits in (1, 3) for cluster in (1, 2)]
TF32_PLANS = [plan for plan in SM90_PLANS if not plan.startswith("square")]
SWEEP_GROUPS, SWEEP_GROUP_SIZE = 20, 16


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


class Tf32Products(TorchDispatchMode):
    """Gives the peer TF32's precision in every product. The CPU has no TF32, and cuBLAS skips it for some shapes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm") and args[0].dtype == torch.float32:
            args = (*args[:-2], *[((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for x in args[-2:]])
        return func(*args, **(kwargs or {}))


def check(op, reference, sample, dtype, device, lay_out=lambda x: x):
    tensors, call = sample.make(dtype, device)
    assert_matches_reference(partial(call, op), partial(call, reference), tensors, lay_out)


def any_layout(rng, x):
    return rng.choice([*LAYOUTS, reversed_strides, torch.clone, torch.clone])(x)


def draw_problem(rng, largest):
    def size():
        value = rng.choice(
            [rng.randint(2, 20), rng.randint(2, largest), 64 * rng.randint(1, largest // 64) + rng.randint(-1, 1)]
        )
        return value if rng.random() < 0.4 else -(-value // 8) * 8

    m, n, k = size(), size(), size()
    # ReLU is left to the case table: over many elements, rounding flips the sign of some z, and so its derivative.
    activation = rng.choice(["gelu", "gelu_tanh", "silu"])
    residual = {"residual": Random(m, n, wide=rng.random() < 0.5)} if rng.random() < 0.4 else {}
    batch = rng.choice([(2,), (2, 2)])
    return rng.choice(
        [
            (F.linear, matrix.linear_reference, matrix.layer((m,), n, k, rng.random() < 0.5, **residual)),
            (F.linear, matrix.linear_reference, matrix.layer((m,), n, k, activation=activation, **residual)),
            (F.matmul, torch.matmul, matrix.product((m, k), (k, n))),
            (F.matmul, torch.matmul, matrix.product((*batch, m // 2, k), (*rng.choice([batch, (1,)]), k, n // 2))),
            (F.mlp, matrix.mlp_reference, matrix.two_layers((m,), k, n, rng.random() < 0.5, activation=activation)),
            (F.gated_mlp, matrix.gated_mlp_reference, matrix.gated_layers((m,), k, n, activation=activation)),
        ]
    )


@pytest.mark.parametrize("path", ["sm90", "sm80", "tf32", "simt"])
@pytest.mark.parametrize("group", range(SWEEP_GROUPS))
@pytest.mark.slow
def test_sweep(kernels, request, monkeypatch, group, path):
    on_gpu = kernels.name == "cuda"
    if path == "tf32":
        request.getfixturevalue("tf32")
    else:
        monkeypatch.setenv("FASTOPS_PATH", path)
    dtypes = {"tf32": [torch.float32], "simt": [*HALF_DTYPES, torch.float32, torch.float64]}.get(path, HALF_DTYPES)
    for seed in range(group * SWEEP_GROUP_SIZE, group * SWEEP_GROUP_SIZE + (SWEEP_GROUP_SIZE if on_gpu else 2)):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        op, reference, sample = draw_problem(rng, 1500 if on_gpu else 200)
        monkeypatch.setenv("FASTOPS_GEMM_PLAN", rng.choice(["", rng.choice(SM90_PLANS)]))
        print(f"seed {seed}")
        with Tf32Products() if path == "tf32" else contextlib.nullcontext():
            check(op, reference, sample, rng.choice(dtypes), kernels.device, partial(any_layout, rng))


@pytest.mark.parametrize("plan", [*SM90_PLANS, "sm80,1,1", "sm80,3,1", "simt,3,1"])
@pytest.mark.slow
def test_every_plan(kernels, monkeypatch, plan):
    """Enough tiles for each block to loop, and enough depth for the ring to wrap; ragged on every side."""
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", plan)
    monkeypatch.setenv("FASTOPS_PATH", plan[:4] if plan[:4] in ("sm80", "simt") else "sm90")
    rows, width, hidden = (5000, 840, 2056) if kernels.name == "cuda" else (392, 200, 264)
    sample = matrix.two_layers((rows,), width, hidden, residual=Random(rows, width, wide=True))
    check(F.mlp, matrix.mlp_reference, sample, torch.bfloat16, kernels.device)
    check(
        F.gated_mlp,
        matrix.gated_mlp_reference,
        matrix.gated_layers((rows // 2,), width, hidden),
        torch.float16,
        kernels.device,
    )


@pytest.mark.parametrize("plan", TF32_PLANS)
@pytest.mark.slow
def test_every_plan_in_tf32(kernels, monkeypatch, tf32, plan):
    """A plan that is forced also forces wgmma, and so the copies of transposed operands."""
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", plan)
    rows, width, hidden = (5000, 840, 2056) if kernels.name == "cuda" else (392, 200, 264)
    with Tf32Products():
        sample = matrix.two_layers((rows,), width, hidden, residual=Random(rows, width))
        check(F.mlp, matrix.mlp_reference, sample, torch.float32, kernels.device)
        sample = matrix.gated_layers((rows // 2,), width, hidden)
        check(F.gated_mlp, matrix.gated_mlp_reference, sample, torch.float32, kernels.device)


@pytest.mark.parametrize("card", ["80,164", "86,100", "120,100"])
@pytest.mark.parametrize("plan", ["", "sm80,3,1"])
def test_cards_with_less_shared_memory(kernels, monkeypatch, card, plan):
    """The emulator refuses a block that such a card could not hold. The A100's ring has two stages."""
    if kernels.name == "cuda":
        pytest.skip("a real card is what it is")
    monkeypatch.setenv("FASTOPS_EMULATED_GPU", card)
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", plan)
    check(F.mlp, matrix.mlp_reference, matrix.two_layers((392,), 200, 264), torch.bfloat16, kernels.device)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 7, 16])
def test_a_few_rows(kernels, rows, dtype):
    n, k = (4099, 4104) if kernels.name == "cuda" else (75, 1096)
    for op, reference, sample in [
        (F.linear, matrix.linear_reference, matrix.layer((rows,), n, k, residual=Random(rows, n, wide=True))),
        (F.linear, matrix.linear_reference, matrix.layer((n,), rows, k, activation="gelu")),
        (F.linear, matrix.linear_reference, matrix.layer((rows,), 5, 9 * k)),
        (F.gated_mlp, matrix.gated_mlp_reference, matrix.gated_layers((rows,), 512, 520)),
    ]:
        check(op, reference, sample, dtype, kernels.device)
    batched = matrix.product((3, rows, k), (3, 20, k))
    check(lambda a, b: F.matmul(a, b.mT), lambda a, b: a @ b.mT, batched, dtype, kernels.device)


@pytest.mark.parametrize("odd_one", ["input", "weight", "bias", "upstream"])
def test_a_layer_with_one_operand_off_alignment(kernels, odd_one):
    shapes = {"input": (4, 1024), "weight": (24, 1024), "bias": (24,), "upstream": (4, 24)}
    tensors = [
        torch.randn(shapes[name]).to(kernels.device, torch.bfloat16).requires_grad_() for name in list(shapes)[:3]
    ]

    def lay_out(x):
        return off_by_one(x) if x.shape == shapes[odd_one] else x

    assert_matches_reference(F.linear, torch.nn.functional.linear, tensors, lay_out)


@pytest.mark.parametrize("plan", ["thin,23,1", "simt,70,1"])
def test_many_splits_are_added_before_the_epilogue(kernels, monkeypatch, plan):
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", plan)
    sample = matrix.layer((21,), 37, 1500, activation="gelu", residual=Random(21, 37))
    dtype = torch.bfloat16 if plan.startswith("thin") else torch.float64
    check(F.linear, matrix.linear_reference, sample, dtype, kernels.device)


def test_an_exact_vector_product_keeps_small_terms(kernels):
    a = torch.full((300, 4000), 2.0**-25, device=kernels.device)
    a[:, 0] = 1
    assert (F.matmul(a, torch.ones_like(a[0])) - (1 + 3999 * 2.0**-25)).abs().max() < 80 * 2.0**-25


def test_float32_follows_the_precision_setting(kernels, request):
    a, b = torch.full((64, 64), 1 + 2**-14, device=kernels.device), torch.eye(64, device=kernels.device)
    assert torch.equal(F.matmul(a, b), a)
    request.getfixturevalue("tf32")
    assert torch.equal(F.matmul(a, b), torch.ones_like(a))


def test_float32_weights_get_unrounded_gradients(backend):
    x = torch.ones(257, 8, device=backend.device)
    weight, bias = (torch.ones(shape, device=backend.device, requires_grad=True) for shape in ((8, 8), 8))
    with torch.autocast(backend.device, torch.bfloat16):
        F.linear(x, weight, bias).sum().backward()
    assert weight.grad.eq(257).all() and bias.grad.eq(257).all()  # bfloat16 has no 257.


def test_out_dtype_returns_the_accumulators(backend):
    ones = torch.ones(8, 257, dtype=torch.bfloat16, device=backend.device)
    assert F.linear(ones, ones, out_dtype=torch.float32).eq(257).all()


@pytest.mark.parametrize("layouts", [(a, b) for a in (False, True) for b in (False, True)])
def test_transposed_operands_are_not_copied(gpu, layouts):
    a, b = (torch.randn(4, 256, 6, 256, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for _ in range(2))
    a, b = (x.mT if transposed else x for x, transposed in zip((a, b), layouts, strict=True))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    product = F.matmul(a, b)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * product.nbytes
    torch.testing.assert_close(product, a @ b)


@pytest.mark.parametrize(("name", "value"), [("FASTOPS_PATH", "sm70"), ("FASTOPS_GEMM_PLAN", "wide")])
def test_a_bad_switch_is_an_error(kernels, monkeypatch, name, value):
    kernels.must_launch = False
    monkeypatch.setenv(name, value)
    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=kernels.device)
    with pytest.raises(ValueError, match=f"{name} is '{value}'; expected"):
        F.matmul(ones, ones)


@pytest.mark.parametrize("path", ["sm90", "sm80", "simt"])
def test_gated_weights_with_unlike_strides(kernels, monkeypatch, path):
    monkeypatch.setenv("FASTOPS_PATH", path)
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", "ping_pong,1,1")
    tensors, _ = matrix.gated_layers((20,), 32, 40).make(torch.bfloat16, kernels.device)
    assert_matches_reference(
        lambda x, gate, up, down: F.gated_mlp(x, gate, padded_rows(up), down), matrix.gated_mlp_reference, tensors
    )


@pytest.mark.parametrize("plan", [f"{tile},1,{cluster}" for tile in SM90_TILES for cluster in (1, 2)])
def test_thin_operands_on_every_tile(kernels, monkeypatch, plan):
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", plan)
    for m, n in ((1, 300), (300, 4), (13, 30)):
        check(F.linear, matrix.linear_reference, matrix.layer((m,), n, 136), torch.bfloat16, kernels.device)


@pytest.mark.parametrize("path", ["sm90", "sm80", "simt"])
def test_two_layers_parameter_gradients(kernels, monkeypatch, path):
    """On a GPU, the sizes of GPT-2's attention, whose two products share one wave."""
    monkeypatch.setenv("FASTOPS_PATH", path)
    rows, width = (4096, 768) if kernels.name == "cuda" else (1030, 56)
    sizes = (3 * width, width, width, width)
    operands = [torch.randint(-3, 4, (rows, size)).to(kernels.device, torch.bfloat16) for size in sizes]
    dtypes = (torch.float32, torch.float32)
    results = linear_wgrad_pair(*operands[:2], *dtypes, *operands[2:], *dtypes, False)
    layers = [[x.double() for x in layer] for layer in (operands[:2], operands[2:])]
    exact = [total.float() for grad, x in layers for total in (grad.T @ x, grad.sum(0))]
    torch.testing.assert_close(list(results), exact, rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [(16384, 768, 3072), (4100, 1024, 1000), (9000, 520, 776)], ids=str)
def test_a_layer_s_two_gradients_side_by_side(gpu, sizes):
    """The weight has few enough tiles for each product to take a part of the GPU. Small integers add up exactly."""
    rows, outputs, inputs = sizes
    grad, x, weight = (
        torch.randint(-1, 2, shape, device="cuda").bfloat16()
        for shape in ((rows, outputs), (rows, inputs), (outputs, inputs))
    )
    grad_x, _, *grad_layer = linear_backward(grad, x, torch.float32, torch.float32, weight, None, None, None, False)
    grad, x, weight = grad.double(), x.double(), weight.double()
    exact = [(grad @ weight).bfloat16(), (grad.T @ x).float(), grad.sum(0).float()]
    torch.testing.assert_close([grad_x, *grad_layer], exact, rtol=0, atol=0)
