"""Attention on the inputs that other kernels have got wrong."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastops import functional as F
from tests.cases.attention import attention_reference, sdpa_reference
from tests.ops.comparison import assert_matches_reference, dtype_name, gradients, upstream_for

assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(params=["sm90", "sm80", "simt"])
def path(request, monkeypatch):
    monkeypatch.setenv("FASTOPS_PATH", request.param)


def qkv(*shape, device, dtype=torch.bfloat16):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=dtype_name)
def test_each_function_keeps_its_own_causal_rule(backend, dtype):
    q, k = (torch.zeros(1, length, 1, 32, dtype=dtype, device=backend.device) for length in (2, 5))
    v = torch.arange(5, device=backend.device).view(1, 5, 1, 1) + k
    assert F.flash_attention(q, k, v, causal=True)[0, :, 0, 0].tolist() == pytest.approx([1.5, 2])
    from_top = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    assert from_top[0, 0, :, 0].tolist() == pytest.approx([0, 0.5])


@pytest.mark.parametrize("form", ["key_mask", "boolean", "bias"])
def test_rows_that_see_nothing_give_zeros(backend, path, form):
    inputs, kept = qkv(1, 6, 2, 64, device=backend.device), torch.arange(6, device=backend.device)[None] >= 2
    mask = torch.where(kept, 0, -torch.inf) if form == "bias" else kept
    out = F.flash_attention(*inputs, causal=True, **{"key_mask" if form == "key_mask" else "attn_mask": mask})
    for x in (out, *gradients(out, inputs, upstream_for(out))):
        assert x[:, :2].eq(0).all() and x.isfinite().all() and x[:, 3:].ne(0).any()


def test_the_drop_in_gives_zeros_for_left_padding(backend):
    inputs, seen = qkv(1, 2, 6, 64, device=backend.device), torch.ones(6, 6, device=backend.device).tril().bool()
    seen[:, :2] = False
    out = F.scaled_dot_product_attention(*inputs, seen)
    for x in (out, *gradients(out, inputs, upstream_for(out))):
        assert x[:, :, :2].eq(0).all() and x.isfinite().all() and x[:, :, 3:].ne(0).any()


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_items_than_a_grid_s_second_dimension_holds(gpu, path, batch, heads):
    inputs = qkv(batch, 2, heads, 64, device="cuda", dtype=torch.float16)
    assert_matches_reference(F.flash_attention, attention_reference, inputs)


def test_the_lowest_float_as_a_mask(backend, path):
    """Hugging Face models mask with it rather than with -inf."""
    seen = torch.ones(20, 20, dtype=torch.bool, device=backend.device).tril()
    bias = torch.where(seen, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    assert_matches_reference(
        partial(F.flash_attention, attn_mask=bias),
        partial(attention_reference, causal=True),
        qkv(1, 20, 2, 32, device=backend.device),
    )


def test_scores_that_keep_growing(backend, path):
    """Each block of keys overtakes the softmax's reference by far."""
    q, k, v = (x.detach() for x in qkv(1, 300, 1, 64, device=backend.device, dtype=torch.float16))
    q[..., 0], k[0, :, 0, 0] = 8, torch.linspace(-60, 60, 300)
    inputs = [x.requires_grad_() for x in (q[:, :20], k, v)]
    assert_matches_reference(F.flash_attention, attention_reference, inputs)


@pytest.mark.parametrize("queries", [1, 20])
def test_nothing_past_a_length_is_read(backend, path, queries):
    q, k, v = (x.detach() for x in qkv(2, 200, 1, 64, device=backend.device))
    attend = partial(F.flash_attention, q[:, :queries], key_lengths=torch.tensor([150, 33], device=backend.device))
    expected = attend(k, v)
    for x in (k, v):
        x[0, 150:], x[1, 33:] = torch.nan, torch.inf
    assert_identical(attend(k, v), expected)


@pytest.mark.parametrize("options", [{}, {"causal": True, "deterministic": True}, {"softcap": 5.0}], ids=str)
@pytest.mark.parametrize("sizes", [(192, 128), (136, 40), (128, 192), (264, 512)], ids=str)
def test_keys_and_values_of_different_sizes(kernels, path, sizes, options):
    shapes = [(1, 135, 2, sizes[0]), (1, 200, 1, sizes[0]), (1, 200, 1, sizes[1])]
    inputs = [torch.randn(shape, device=kernels.device).half().requires_grad_() for shape in shapes]
    assert_matches_reference(partial(F.flash_attention, **options), partial(attention_reference, **options), inputs)


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_unaligned_views(backend, offset):
    def moved(x):
        return x.new_empty(x.numel() + offset)[offset:].view(x.shape).copy_(x)

    inputs = qkv(1, 2, 16, 64, device=backend.device)
    assert_matches_reference(F.scaled_dot_product_attention, sdpa_reference, inputs, lay_out=moved)


@pytest.mark.parametrize(
    "lay_out", [lambda g: g.transpose(1, 2).contiguous().transpose(1, 2), lambda g: g[0, 0, 0, 0].expand_as(g)]
)
def test_the_upstream_gradient_has_strides_of_its_own(backend, path, lay_out):
    inputs = qkv(2, 33, 4, 64, device=backend.device, dtype=torch.float16)
    assert_matches_reference(F.flash_attention, attention_reference, inputs, lay_out_upstream=lay_out)


def test_mixed_dtypes_under_autocast(backend):
    q = torch.randn(1, 16, 2, 64, device=backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        for attend in (F.flash_attention, F.scaled_dot_product_attention):
            assert_identical(attend(q, q, q.bfloat16()), attend(*[q.bfloat16()] * 3))


def test_the_drop_in_lays_its_result_out_like_the_query(backend):
    inputs = qkv(2, 4, 6, 16, device=backend.device)
    for views in (inputs, [x.transpose(1, 2) for x in inputs]):
        assert F.scaled_dot_product_attention(*views).stride() == views[0].stride()


def test_one_compilation_serves_every_length(device):
    torch.compiler.reset()
    attend = partial(F.flash_attention, causal=True, return_lse=True, deterministic=True)
    compiled = torch.compile(
        attend, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for length in (128, 129, 200):
        inputs = qkv(2, 3, length, 64, device=device)
        with torch.compiler.set_stance("default" if length == 128 else "fail_on_recompile"):
            runs = [function(*(x.transpose(1, 2) for x in inputs)) for function in (compiled, attend)]
        upstream = upstream_for(runs[1])
        assert_identical(*[(*outputs, *gradients(outputs, inputs, upstream)) for outputs in runs])


def dropped(size, device):
    """With equal scores, one-hot values and these as dO, both out and dV^T are the weights after dropout."""
    zeros = torch.zeros(1, size, 1, size, device=device, dtype=torch.bfloat16)
    one_hot = torch.eye(size).view(zeros.shape).to(zeros).requires_grad_()

    def run(wrap=lambda function: function):
        out = wrap(lambda v: F.flash_attention(zeros, zeros, v, dropout_p=0.2))(one_hot)
        (grad,) = torch.autograd.grad(out, one_hot, one_hot.detach())
        return out.detach()[0, :, 0] > 0, grad[0, :, 0].T > 0

    return run


def test_dropout_has_its_rate_and_no_pattern(backend, path):
    forward, backward = dropped(128, backend.device)()
    assert_identical(forward, backward)
    assert forward.float().mean().item() == pytest.approx(0.8, abs=0.015)
    for dim in (0, 1):
        for distance in (1, 2, 8, 16, 64):
            assert (forward & forward.roll(distance, dim)).float().mean().item() == pytest.approx(0.64, abs=0.025)


def test_recomputation_draws_the_same_dropout(device):
    assert_identical(*dropped(64, device)(lambda function: partial(checkpoint, function, use_reentrant=False)))


def test_each_replay_of_a_graph_draws_new_dropout(gpu):
    run = dropped(64, "cuda")
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward, backward = run()
    masks = []
    for _ in range(2):
        graph.replay()
        assert_identical(forward, backward)
        masks.append(forward.clone())
    assert not torch.equal(*masks)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 300, "softcap": 20.0}], ids=str)
def test_100_deterministic_repeats(gpu, path, size, options):
    inputs = qkv(2, 1024, 4, size, device="cuda")
    out = F.flash_attention(*inputs, deterministic=True, **options)
    repeat = partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
    first = repeat()
    for _ in range(100):
        assert all(map(torch.equal, repeat(), first))


def test_torch_s_flag_makes_backward_deterministic(gpu):
    inputs = [*qkv(2, 1024, 4, 64, device="cuda"), torch.randn(1024, device="cuda", requires_grad=True)]
    outs = F.flash_attention(*inputs[:3]), F.flash_attention(*inputs[:3], attn_mask=inputs[3])
    repeat = partial(torch.autograd.grad, outs, inputs, upstream_for(outs), retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        first = repeat()
        assert all(all(map(torch.equal, repeat(), first)) for _ in range(50))
    finally:
        torch.use_deterministic_algorithms(False)


def test_memory_is_linear_in_length(gpu, path):
    def peak(length):
        inputs = qkv(1, length, 2, 64, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        F.flash_attention(*inputs, causal=True).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(8192) <= 4.1 * peak(2048)


@pytest.mark.parametrize("path", ["sm90", "sm80"])
@pytest.mark.parametrize("levels", [(-1e9, 0, 0), (-900, 0, 3), (0, 4, 60), (0, 500, -500), (1e4, 1e4, -1e4)], ids=str)
def test_scores_that_leap_from_block_to_block(kernels, monkeypatch, path, levels):
    """The first column sets each run of keys at a level, as a mask that is folded into the product does."""
    monkeypatch.setenv("FASTOPS_PATH", path)
    q, k, v = (torch.randn(1, length, 1, 64, device=kernels.device).bfloat16() for length in (20, 384, 384))
    q[..., 0], k[0, :, 0, 0] = 8, torch.tensor(levels).repeat_interleave(128)
    scores = q[0, :, 0].double() @ k[0, :, 0].double().T / 8
    out, lse = F.flash_attention(q, k, v, return_lse=True)
    torch.testing.assert_close(out[0, :, 0].double(), scores.softmax(1) @ v[0, :, 0].double(), rtol=0.01, atol=0.01)
    torch.testing.assert_close(lse[0, 0].double(), scores.logsumexp(1), rtol=1e-6, atol=1e-3)
