"""Layers in FP8, against the recipes written out in float64."""

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F
from fastops.ops.core.layer import Adapted
from fastops.ops.layers import mlp
from tests.ops import float8_reference as reference
from tests.ops.comparison import off_by_one, padded_rows, reversed_strides, saved_in
from tests.ops.float8_reference import RECIPES, assert_same_product, distance
from tests.ops.test_float8_kernels import DTYPES, uneven

pytestmark = pytest.mark.float8

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def results(function, tensors, grad):
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(*leaves)
    return [y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))]


def check_linear(x, weight, bias, grad, recipe, dtype=None):
    ours = results(lambda *tensors: F.linear(*tensors, float8=recipe), (x, weight, bias), grad)
    wide = [each.double() for each in (x, weight, bias)]
    expected = results(lambda *tensors: reference.linear(*tensors, recipe, dtype or x.dtype), wide, grad)
    for mine, theirs, given in zip(ours, expected, (grad, x, weight, bias), strict=True):
        assert mine.dtype == given.dtype
        assert_same_product(mine.to(dtype or mine.dtype), theirs)
    return ours


def layer(tokens, device, dtype=torch.bfloat16, n=80, k=144):
    """An input, a weight, a bias and an upstream gradient."""
    count = torch.Size(tokens).numel()
    x, grad = [uneven(count, width, device, dtype).view(*tokens, width) for width in (k, n)]
    return [x, uneven(n, k, device, dtype, 0.05), torch.randn(n).to(device, dtype), grad]


@every_recipe
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [(1,), (3, 7), (200,), (0,)], ids=str)
def test_all_three_products_follow_the_recipe(backend, recipe, dtype, tokens):
    check_linear(*layer(tokens, backend.device, dtype), recipe)


@every_recipe
def test_any_layout(backend, recipe):
    for lay_out in (off_by_one, padded_rows, reversed_strides):
        check_linear(*map(lay_out, layer((3, 7), backend.device, n=75, k=37)), recipe)
    with saved_in(reversed_strides):
        check_linear(*layer((3, 7), backend.device), recipe)


@every_recipe
def test_autocast_casts_float32_weights_straight_to_fp8(backend, recipe):
    *tensors, grad = layer((40,), backend.device, torch.float32)
    with torch.autocast(backend.device, torch.bfloat16):
        check_linear(*tensors, grad.bfloat16(), recipe, torch.bfloat16)


@every_recipe
@pytest.mark.parametrize("rows", [slice(None), slice(3, 4)], ids=["all", "one"])
def test_zeros_give_zeros(backend, recipe, rows):
    for place in (0, 1, 3):
        tensors = layer((20,), backend.device)
        tensors[place][rows], tensors[2][:] = 0, 0
        y, grad_x, *_ = check_linear(*tensors, recipe)
        assert not {0: y[rows], 1: y[:, rows], 3: grad_x[rows]}[place].any()


@every_recipe
def test_a_small_float16_input_is_as_accurate_as_a_usual_one(backend, recipe):
    x, weight, _, _ = layer((64,), backend.device, torch.float16)
    errors = []
    for amax in (1.0, 1e-3):
        scaled = (x.float() * (amax / x.abs().max().item())).half()
        errors.append(distance(F.linear(scaled, weight, float8=recipe), scaled.double() @ weight.double().T))
    assert errors[1] < 1.2 * errors[0] < 0.06


def test_rowwise_scales_keep_what_an_outlier_takes_from_tensorwise(backend):
    x, weight, _, _ = layer((64,), backend.device)
    x[0] *= 1e6
    exact = x[1:].double() @ weight.double().T
    tensorwise, rowwise = [distance(F.linear(x, weight, float8=recipe)[1:], exact) for recipe in RECIPES]
    assert rowwise < 0.05 and tensorwise > 0.5


def even(rows, cols, device, scale=1.0):
    """For several layers. Among uneven values, one rounding of a large one would decide the error."""
    return (torch.randn(rows, cols) * scale).to(device, torch.bfloat16)


def assert_follows_recipe(function, written_out, tensors, grad, recipe):
    """A last bit of the hidden values may flip their rounding, so the bound is a part of FP8's own error."""
    wide = [x.double() for x in tensors]
    rounded, exact = [results(lambda *of, r=r: written_out(r, *of), wide, grad) for r in (recipe, None)]
    for ours, expected, truth in zip(results(function, tensors, grad), rounded, exact, strict=True):
        assert distance(ours, expected) < 0.4 * distance(expected, truth) + torch.finfo(torch.bfloat16).eps


@every_recipe
@pytest.mark.parametrize("is_gated", [False, True])
def test_mlps(backend, recipe, is_gated):
    x, up = even(140, 144, backend.device).view(2, 70, 144), even(200, 144, backend.device, scale=0.05)
    bias = even(1, 200, backend.device)[0]
    gate, down = even(200, 144, backend.device, scale=0.05), even(144, 200, backend.device, scale=0.05)

    def written_out(recipe, x, up, other, down):
        hidden = reference.linear(x, up, None if is_gated else other, recipe, torch.bfloat16)
        hidden = (
            T.silu(reference.linear(x, other, None, recipe, torch.bfloat16)) * hidden if is_gated else T.silu(hidden)
        )
        return x + reference.linear(hidden, down, None, recipe, torch.bfloat16)

    def ours(x, up, other, down):
        options = {"activation": "silu", "residual": x, "float8": recipe}
        return F.gated_mlp(x, other, up, down, **options) if is_gated else F.mlp(x, up, other, down, None, **options)

    assert_follows_recipe(ours, written_out, (x, up, gate if is_gated else bias, down), torch.randn_like(x), recipe)


@every_recipe
@pytest.mark.parametrize("p", [0.0, 0.5])
@pytest.mark.parametrize("trained", ["adapters", "b", "all"])
def test_adapters_stay_in_16_bits_on_an_fp8_base(backend, recipe, p, trained):
    device, dtype = backend.device, torch.bfloat16
    x, shapes = even(128, 64, device), [(136, 64), (136, 64), (64, 136)]
    every = [even(*each, device, scale=0.1) for n, k in shapes for each in ((n, k), (8, k), (n, 8))]
    places = [i for i in range(9) if i % 3 in {"adapters": (1, 2), "b": (2,), "all": (0, 1, 2)}[trained]]
    seeds = [torch.tensor([place], device=device) if p else None for place in range(3)]

    def layers_of(given):
        tensors = [
            dict(zip(places, given, strict=True)).get(i, each.to(given[0].dtype)) for i, each in enumerate(every)
        ]
        return [tensors[i : i + 3] for i in (0, 3, 6)]

    def ours(x, *given):
        layers = [
            Adapted(w, None, a, b, 2.0, s, p, recipe) for (w, a, b), s in zip(layers_of(given), seeds, strict=True)
        ]
        return mlp.gated_mlp.adapted(x, None, mlp.Weights(*layers), mlp.Options("silu", dtype))

    def written_out(recipe, x, *given):
        def adapted(place, x):
            weight, a, b = layers_of(given)[place]
            kept = F.dropout(torch.ones_like(x, dtype=dtype), p, seed=seeds[place]) if p else 1
            return reference.linear(x, weight, None, recipe, dtype) + 2 * (x * kept) @ a.T @ b.T

        return adapted(2, T.silu(adapted(0, x)) * adapted(1, x))

    assert_follows_recipe(ours, written_out, [x, *[every[i] for i in places]], torch.randn_like(x), recipe)


@every_recipe
def test_backward_keeps_the_input_in_one_byte_and_no_copy_of_the_weight(device, recipe):
    x, weight, _, _ = [each.requires_grad_() for each in layer((128,), device)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        F.linear(x, weight, float8=recipe)
    matrices = [each for each in saved if each.dim() == 2 and each.data_ptr() != weight.data_ptr()]
    assert [(each.dtype, each.numel()) for each in matrices] == [(torch.float8_e4m3fn, x.numel())]


@every_recipe
def test_accumulation_adds_in_place(backend, recipe):
    x, weight, _, grad = layer((40,), backend.device, torch.float32)
    weight, totals = torch.nn.Parameter(weight), []
    for _ in range(2):
        F.linear(x, weight, float8=recipe).backward(grad)
        totals.append((weight.grad.clone(), weight.grad.data_ptr()))
    assert torch.equal(totals[1][0], 2 * totals[0][0]) and totals[1][1] == totals[0][1]


def test_what_fp8_cannot_do_raises(device):
    x, weight, _, _ = [each.requires_grad_() for each in layer((4,), device)]
    with pytest.raises(ValueError, match=r"linear: float8 is 'blockwise'; expected True, False, 'tensorwise' or"):
        F.linear(x, weight, float8="blockwise")
    with pytest.raises(TypeError, match="float64"):
        F.linear(x.double(), weight.double(), float8=True)
    with pytest.raises(RuntimeError, match="only a first derivative"):
        torch.autograd.grad(F.linear(x, weight, float8=True).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="only a first derivative"):
        torch.func.grad(lambda x: F.linear(x, weight, float8=True).sum())(x)
