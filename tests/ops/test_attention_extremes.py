"""Attention where float32 itself runs short: very many keys, huge scores, very many sequences."""

from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fastops import functional as F
from tests.cases.attention import attention_reference
from tests.ops.comparison import HALF_DTYPES, assert_matches_reference, dtype_name

PATHS = ["sm90", "sm80", "simt"]


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    monkeypatch.setenv("FASTOPS_PATH", request.param)


def with_gradients(tensors, dtype, device):
    return [x.to(device, dtype).requires_grad_() for x in tensors]


def one_strong_key(queries, keys, size, lead, place, device):
    q, k, v = (torch.randn(1, length, 1, size) for length in (queries, keys, keys))
    q[..., 0], k[..., 0] = size**0.5, 0
    k *= 0.1
    k[0, place, 0, 0] = lead
    return with_gradients([q, k, v + 1], torch.float16, device)


@pytest.mark.parametrize("queries", [1, 17])
def test_faint_keys_keep_their_weight(kernels, path, queries):
    """Each is below half a step of float32 beside the strong one, and of a float16 subnormal."""
    q, k, v = (x.detach() for x in one_strong_key(queries, 8192, 32, 17.5, 0, kernels.device))
    v[:, 0], v[:, 1:] = 0, 1000
    out, lse = F.flash_attention(q, k, v, return_lse=True)
    exact_out, exact_lse = attention_reference(q.double(), k.double(), v.double(), return_lse=True)
    torch.testing.assert_close(out.double(), exact_out, rtol=2e-3, atol=0)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"softcap": 200.0, "return_lse": True}], ids=str)
@pytest.mark.parametrize("sink", [None, 15])
def test_gradients_beside_one_strong_key(kernels, path, options, sink):
    options = options | {"sinks": sink and torch.full((1,), sink, dtype=torch.float16, device=kernels.device)}
    inputs = one_strong_key(3, 33000, 32, 17.5, 0, kernels.device)
    assert_matches_reference(partial(F.flash_attention, **options), partial(attention_reference, **options), inputs)


@pytest.mark.parametrize("place", [0, 70000, -1])
@pytest.mark.parametrize("lead", [14, 16.8, 20])
@pytest.mark.parametrize("size", [64, 128])
def test_one_strong_key_among_131072(gpu, path, size, lead, place):
    inputs = one_strong_key(128, 131072, size, lead, place, "cuda")
    assert_matches_reference(F.flash_attention, attention_reference, inputs)


def tied(queries, keys, level, dtype, device, first_tie=0):
    """From `first_tie` on, every key's dot product is about `level`. The other columns give q and k gradients."""
    q, k, v = (torch.randn(1, length, 1, 32) for length in (queries, keys, keys))
    q[..., 16:], k[..., :16] = 0, 0
    q[..., :16], k[:, first_tie:, :, :16] = (abs(level) / 16) ** 0.5, (abs(level) / 16) ** 0.5 * (level / abs(level))
    return with_gradients([q, k, v], dtype, device)


def assert_ties_share_evenly(inputs, first_tie=0, **options):
    """The reference is given scores of zero, since PyTorch's own overflow in float16."""
    q, k, v = inputs
    out = F.flash_attention(q, k, v, **options)
    upstream = torch.randn_like(out)
    ours = out, *torch.autograd.grad(out, inputs, upstream)
    q, k, v = (x.detach().double().requires_grad_() for x in inputs)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * options.get("scale", 32**-0.5)
    seen = torch.ones_like(scores, dtype=torch.bool)
    seen[..., :first_tie] = False
    if options.get("causal"):
        seen = seen.tril(k.shape[1] - q.shape[1])
    out = torch.einsum("bhqk,bkhd->bqhd", (scores - scores.detach()).masked_fill(~seen, -torch.inf).softmax(-1), v)
    exact = out, *torch.autograd.grad(out, (q, k, v), upstream.double())
    for index, (mine, truth) in enumerate(zip(ours, exact, strict=True)):
        if index == 1:  # Along the keys' large columns, dQ is a sum that cancels.
            mine, truth = mine[..., 16:], truth[..., 16:]
        allowed = 8 * torch.finfo(mine.dtype).eps * truth.abs().max().item()
        torch.testing.assert_close(mine.double(), truth, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    ("dtype", "level"),
    [(torch.bfloat16, level) for level in (6e11, -6e11, 1e8, 1e30)] + [(torch.float16, 1e8), (torch.float32, 6e11)],
    ids=dtype_name,
)
def test_equal_huge_scores_give_the_mean(kernels, path, dtype, level):
    assert_ties_share_evenly(tied(20, 150, level, dtype, kernels.device), causal=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=dtype_name)
@pytest.mark.parametrize(("queries", "options"), [(1, {}), (20, {"deterministic": True}), (20, {"scale": -0.3})])
def test_equal_huge_scores_after_usual_ones(kernels, path, dtype, queries, options):
    level = -1e8 if "scale" in options else 1e8
    assert_ties_share_evenly(tied(queries, 600, level, dtype, kernels.device, 200), 200, **options)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 64), (torch.bfloat16, 512), (torch.float32, 64), (torch.float32, 256)],
    ids=dtype_name,
)
def test_backward_rounds_a_huge_score_alike_in_every_kernel(kernels, path, dtype, size):
    """Equal keys, whose products with the queries are not exact. One rounding step of these scores is over 100."""
    q, k, v = (torch.randn(1, length, 1, size) for length in (20, 1, 40))
    inputs = with_gradients([q * 1e5, k.repeat(1, 40, 1, 1) * 1e5, v], dtype, kernels.device)
    upstream = torch.randn_like(inputs[0])
    (grad_v,) = torch.autograd.grad(F.flash_attention(*inputs), inputs[2], upstream)
    torch.testing.assert_close(grad_v, upstream.sum(1, keepdim=True).expand_as(grad_v) / 40, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=dtype_name)
def test_queries_that_the_lowest_float_masks_wholly(backend, path, dtype):
    """As left padding is in Hugging Face models. The bias absorbs the scores, so such a query takes the mean."""
    inputs = with_gradients([torch.randn(1, 40, 1, 32) for _ in "qkv"], dtype, backend.device)
    bias = torch.zeros(40, 40, dtype=dtype, device=backend.device)
    bias[:3], bias[:, :3] = torch.finfo(dtype).min, torch.finfo(dtype).min
    ours, reference = (partial(attend, attn_mask=bias) for attend in (F.flash_attention, attention_reference))
    assert_matches_reference(ours, reference, inputs)


def bytes_allocated(run, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    return sum(max(event.nbytes(), 0) for event in profiler.profiler.kineto_results.events())


def check_short_sequences(count, size, is_packed, device):
    inputs = with_gradients([torch.randn(count, 3, 1, size) for _ in "qkv"], torch.bfloat16, device)
    boundaries = torch.arange(0, 3 * count + 1, 3, device=device) if is_packed else None
    attend = partial(F.flash_attention, cu_seqlens=boundaries)
    out = attend(*inputs)
    backward = partial(torch.autograd.grad, out, inputs, torch.randn_like(out))
    assert 3 * out.nbytes <= bytes_allocated(backward, device) <= 5 * out.nbytes
    assert_matches_reference(attend, attention_reference, inputs)


@pytest.mark.parametrize("is_packed", [True, False])
def test_short_sequences_take_little_memory(kernels, is_packed):
    check_short_sequences(130, 136, is_packed, kernels.device)


@pytest.mark.parametrize("is_packed", [True, False])
def test_70000_short_sequences_take_little_memory(gpu, path, is_packed):
    check_short_sequences(70000, 16, is_packed, "cuda")


def test_a_float32_bias_that_many_sequences_share(kernels, path):
    """Added one after another in float32, the terms of its gradient would lose several digits."""
    tensors = [*torch.randn(3, 2048, 2, 1, 4), torch.randn(1, 2, 2)]
    inputs = with_gradients(tensors, torch.float32, kernels.device)
    out = F.flash_attention(*inputs[:3], attn_mask=inputs[3])
    upstream = torch.randn_like(out)
    whole = inputs[3].detach().expand(2048, 1, 2, 2).clone().requires_grad_()
    (terms,) = torch.autograd.grad(F.flash_attention(*inputs[:3], attn_mask=whole), whole, upstream)
    (total,) = torch.autograd.grad(out, inputs[3], upstream)
    torch.testing.assert_close(total, terms.double().sum(0).float(), rtol=2**-23, atol=0)
