"""Edges of activations, copies, reductions, norms and plain losses that random samples do not reach."""

import inspect
import itertools
import math

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F
from fastops.ops.core.copy import cast_each, cast_op, cat, contiguous
from fastops.ops.elementwise.curves import CURVES
from tests.cases.activation import relu2
from tests.cases.rows import gemma_reference, llama_reference
from tests.ops.comparison import DTYPES, assert_matches_reference, dtype_name, off_by_one

ACTIVATIONS = sorted(set(CURVES) - {"gelu_tanh", "sigmoid_output", "tanh_output"})
NAMESAKES = sorted(set(F.__all__) & set(dir(T)) - {"linear_cross_entropy"})


def random(*shape, device, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("name", [name for name in NAMESAKES if inspect.isfunction(getattr(T, name))])
def test_positional_arguments_are_those_of_torch(name):
    # torch's max_pool2d only dispatches, and takes *args.
    functions = getattr(F, name), T.max_pool2d_with_indices if name == "max_pool2d" else getattr(T, name)
    ours, theirs = (inspect.signature(function).parameters.values() for function in functions)
    expected = [(p.name, p.default) for p in theirs if p.kind != p.KEYWORD_ONLY]
    assert [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY] == expected


def test_other_names_of_torch_s_are_torch_s_own():
    assert F.pad is T.pad and F.interpolate is T.interpolate and F.relu is not T.relu and "pad" not in F.__all__
    with pytest.raises(AttributeError, match="no attribute 'no_such_op'"):
        _ = F.no_such_op


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_a_backward_graph_that_torch_has_cached_may_still_pass_the_input(backend, name):
    x = random(8, device=backend.device)
    (expected,) = torch.autograd.grad(getattr(torch, name)(x).sum(), x)
    derivative = torch.ops.fastops.activation_backward(torch.ones_like(x), x.detach(), None, name, 0.0, 0.0)
    torch.testing.assert_close(derivative, expected)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_at_kinks_and_extremes(backend, name):
    points = [0.0, 3.0, -3.0, 6.0, 20.0, 1e-12, -1e-12, 90.0, -90.0, 1e15, -1e15]
    x = torch.tensor(points, device=backend.device, requires_grad=True)
    exact = x.detach().double().requires_grad_()
    ours, theirs = getattr(F, name)(x), (relu2 if name == "relu2" else getattr(T, name))(exact)
    torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-30)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0].float() for y, x in ((ours, x), (theirs, exact))))
    assert getattr(F, name)(torch.tensor([math.nan], device=backend.device)).isnan()


def test_the_derivative_of_tanh_gelu_as_it_levels_off(backend):
    x = torch.linspace(2, 6, 4096, device=backend.device, requires_grad=True)
    (derivative,) = torch.autograd.grad(F.gelu(x, approximate="tanh").sum(), x)
    (exact,) = torch.autograd.grad(T.gelu(wide := x.double(), approximate="tanh").sum(), wide)
    assert (derivative - exact).abs().max() < 4 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize(
    "name", [name for name in ACTIVATIONS if "inplace" in inspect.signature(getattr(F, name)).parameters]
)
def test_in_place_activations(backend, name):
    assert_matches_reference(
        lambda x: getattr(F, name)(4 * x, inplace=True),
        lambda x: getattr(T, name)(4 * x),
        [random(99, device=backend.device)],
    )


def test_an_in_place_activation_is_noticed_by_autograd(device):
    saved = random(8, device=device).exp()
    F.relu(saved, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    with pytest.raises(RuntimeError, match="elements share memory"):
        F.relu(torch.ones(1, device=device).expand(4), inplace=True)


def test_a_float32_bias_for_each_channel_of_a_half_input(backend):
    x, bias = random(2, 8, 3, 5, device=backend.device, dtype=torch.bfloat16), random(8, 1, 1, device=backend.device)
    y = F.silu(x.to(memory_format=torch.channels_last), bias=bias)
    torch.testing.assert_close(y, T.silu(x.float() + bias.bfloat16()).bfloat16())
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert torch.autograd.grad(y.sum(), bias)[0].dtype == torch.float32


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int32, torch.int64], ids=dtype_name)
@pytest.mark.parametrize("shape", [(128, 64), (65, 131), (2, 9, 70), (3, 8, 2, 12)], ids=str)
def test_every_permutation_is_copied_exactly(kernels, shape, dtype):
    x = (torch.randn(shape, device=kernels.device, dtype=torch.float64) * 1000).to(dtype)
    for order, source in itertools.product(itertools.permutations(range(len(shape))), (x, off_by_one(x), x[1:])):
        assert torch.equal(contiguous(source.permute(order)), source.permute(order))


@pytest.mark.parametrize(("source", "dtype"), list(itertools.permutations(DTYPES, 2)), ids=dtype_name)
def test_a_transpose_converts_on_the_way(kernels, source, dtype):
    x = torch.randn(70, 24, device=kernels.device).to(source).T
    assert torch.equal(cast_op(x, dtype, True), x.to(dtype))


@pytest.mark.parametrize("name", ["sum", "amax"])
def test_reductions_over_every_set_of_dimensions_in_every_order(backend, name):
    x = torch.randint(-9, 9, (2, 3, 4, 5), device=backend.device).float()
    for order, count in itertools.product(itertools.permutations(range(4)), range(1, 5)):
        for dims in itertools.combinations(range(4), count):
            assert torch.equal(getattr(F, name)(x.permute(order), dims), getattr(torch, name)(x.permute(order), dims))


def test_half_precision_sums_round_once(backend):
    x = torch.ones(300, 2, 300, dtype=torch.float16, device=backend.device)
    assert F.mean(x, (0, 2)).tolist() == [1, 1]  # The sums are beyond float16.
    assert F.sum(x, dtype=torch.float32) == 180000


@pytest.mark.parametrize("dim", [0, 1])
def test_amax_keeps_nan_and_shares_among_ties(backend, dim):
    x = torch.tensor([[2, 1, 2], [-math.inf] * 3, [1, math.nan, 3]], device=backend.device)
    x = (x if dim else x.T.contiguous()).requires_grad_()
    results = [(y, *torch.autograd.grad(y.sum(), x)) for y in (F.amax(x, dim), torch.amax(x, dim))]
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("width", [480, 4065, 19816])
def test_a_constant_row_gives_the_bias(backend, width):
    x, bias = torch.randn(9, 1, device=backend.device).repeat(1, width), torch.randn(width, device=backend.device)
    torch.testing.assert_close(F.layer_norm(x, (width,), None, bias), bias.expand_as(x), rtol=0, atol=1e-6)


@pytest.mark.parametrize("odd_one", range(3))
def test_a_norm_with_one_operand_off_alignment(backend, odd_one):
    tensors = [
        torch.randn(shape, dtype=torch.bfloat16, device=backend.device) for shape in ((4, 1024), 1024, (4, 1024))
    ]

    def results(x, weight, grad):
        y = F.rms_norm(x.requires_grad_(), (1024,), weight.requires_grad_())
        return y, *torch.autograd.grad(y, (x, weight), grad)

    shifted = [off_by_one(x) if index == odd_one else x for index, x in enumerate(tensors)]
    torch.testing.assert_close(results(*shifted), results(*tensors))


@pytest.mark.parametrize("width", [896, 1152, 2560, 3584, 5120])
def test_add_rms_norm_at_real_widths(backend, width):
    assert_matches_reference(
        lambda x, r, w: F.add_rms_norm(x, r, (width,), w, 1e-6),
        lambda x, r, w: (T.rms_norm(x + r, (width,), w, 1e-6), x + r),
        [random(*shape, device=backend.device, dtype=torch.float16) for shape in ((3, width), (3, width), (width,))],
    )


@pytest.mark.parametrize("stream", [None, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [384, 512, 768, 1024, 2304, 3072, 8192])
def test_rows_that_fill_their_warps_exactly(kernels, width, stream):
    """The count of rows leaves the last block part empty."""
    rows = 1061 if kernels.name == "cuda" else 11
    x = random(rows, width, device=kernels.device, dtype=torch.bfloat16)
    parameters = [random(width, device=kernels.device, dtype=stream or x.dtype) for _ in range(2)]
    if stream is None:
        assert_matches_reference(*[lambda x, *p, m=m: m.layer_norm(x, (width,), *p) for m in (F, T)], [x, *parameters])
        assert_matches_reference(
            *[lambda x, w, m=m: m.rms_norm(x, (width,), w, 1e-6) for m in (F, T)], [x, parameters[0]]
        )
        return
    assert_matches_reference(
        lambda x, r, *p: F.add_layer_norm(x, r, (width,), *p, out_dtype=x.dtype),
        lambda x, r, *p: (T.layer_norm(x + r, (width,), *p).to(x.dtype), x + r),
        [x, random(rows, width, device=kernels.device, dtype=stream), *parameters],
    )


@pytest.mark.parametrize("width", [8200, 8201])
def test_persistent_clusters_take_many_rows(kernels, width):
    tensors = [random(*shape, device=kernels.device) for shape in ((11, width), (width,))]
    assert_matches_reference(*[lambda x, w, m=m: m.layer_norm(x, (width,), w) for m in (F, T)], tensors)


@pytest.mark.parametrize(("casting", "reference"), [("llama", llama_reference), ("gemma", gemma_reference)])
def test_casting_orders_round_as_their_models_do(backend, casting, reference):
    x, weight = (random(*shape, device=backend.device, dtype=torch.bfloat16) for shape in ((64, 128), (128,)))
    expected = reference(x, weight)
    assert F.rms_norm(x, (128,), weight, 1e-6, casting=casting).ne(expected).float().mean() < 0.002
    assert F.rms_norm(x, (128,), weight + (casting == "gemma"), 1e-6).ne(expected).float().mean() > 0.1


def test_softmax_of_a_row_too_long_for_shared_memory(kernels):
    x = random(1, 100003, device=kernels.device)
    assert_matches_reference(lambda x: F.softmax(x, -1), lambda x: T.softmax(x, -1), [x])


def test_softmax_of_a_row_masked_with_the_lowest_number(backend):
    x = torch.full((2, 64), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16, device=backend.device)
    assert F.softmax(x, -1).eq(1 / 64).all()


def test_binary_cross_entropy_keeps_its_tails(backend):
    x = torch.tensor([-1e4, -30, 0, 30, 1e4] * 2, device=backend.device, requires_grad=True)
    target = torch.tensor([0.0] * 5 + [1.0] * 5, device=backend.device)
    losses, signed = F.binary_cross_entropy_with_logits(x, target, reduction="none"), x * (1 - 2 * target)
    torch.testing.assert_close(losses, T.softplus(signed), rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), x)[0].abs(), signed.sigmoid(), rtol=1e-5, atol=0)


def test_a_float16_mean_applies_the_loss_scale_before_it_rounds(backend):
    x = torch.full((1 << 16,), 2**-12, dtype=torch.float16, device=backend.device, requires_grad=True)
    (F.mse_loss(x, torch.zeros(1 << 16, device=backend.device)) * 65536).backward()
    assert x.grad.eq(2**-11).all()  # Unscaled, it would be 2^-27, which is 0 in float16.


def test_a_broadcast_target_draws_a_warning(device):
    with pytest.warns(UserWarning, match="seldom what is meant"):
        F.mse_loss(torch.ones(4, 1, device=device), torch.ones(4, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_parts_may_have_any_sizes_strides_and_number(backend, dtype):
    parts = [torch.randn(size, 3, device=backend.device) for size in (1700, 1, 0, 4096, 8, 9, 1, 17, 4097, 64)]
    parts += [torch.randn(3, 9, device=backend.device).half().t(), parts[0][1:]]
    expected = [part.to(dtype) for part in parts]
    assert torch.equal(cat(parts, dtype), torch.cat(expected))
    torch.testing.assert_close(cast_each(parts, dtype), expected, rtol=0, atol=0)
