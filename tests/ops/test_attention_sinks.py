"""A sink: a logit for each head that joins its softmax and has no value."""

from functools import partial

import pytest
import torch

import fastops
from fastops import functional as F
from tests.cases.attention import attention_reference, packed_reference
from tests.ops.comparison import DTYPES, assert_matches_reference, dtype_name


@pytest.fixture(params=["sm90", "sm80", "simt"])
def path(request, monkeypatch):
    monkeypatch.setenv("FASTOPS_PATH", request.param)


def with_sinks(function, **options):
    return lambda *tensors: function(*tensors[:-1], sinks=tensors[-1], **options)


def random(*shapes, dtype, device):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("queries", "keys"), [(20, 7), (20, 300), (1, 1100)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=dtype_name)
def test_a_sink_counts_once_and_unscaled(backend, path, dtype, queries, keys):
    """The last shape decodes over split keys."""
    sinks = torch.tensor([-torch.inf, 0, 6, 200], device=backend.device)
    q, k = (torch.zeros(1, *shape, 16, dtype=dtype, device=backend.device) for shape in ((queries, 4), (keys, 2)))
    out, lse = F.flash_attention(q, k, k + 1, sinks=sinks, scale=3.0, causal=True, return_lse=True)
    seen = (torch.arange(queries, device=backend.device) + keys - queries + 1).clamp(min=0)[:, None].double()
    total = seen + sinks.double().exp()
    torch.testing.assert_close(out[0, ..., 0], (seen / total).nan_to_num().to(dtype))
    torch.testing.assert_close(lse[0].T, total.log().float())


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_sinks_keep_a_dtype_of_their_own(backend, dtype):
    q, k, v = random(*[(1, 9, 3, 16)] * 3, dtype=dtype, device=backend.device)
    values = torch.tensor([-1, 0.5, 2], device=backend.device)
    results = []
    for sinks_dtype in DTYPES:
        sinks = values.to(sinks_dtype, copy=True).requires_grad_()
        out = F.flash_attention(q, k, v, sinks=sinks)
        results.append((out, torch.autograd.grad(out, sinks, v)[0].bfloat16()))
    torch.testing.assert_close(results, [results[-1]] * len(DTYPES))


@pytest.mark.parametrize("is_packed", [False, True])
def test_only_the_sinks_are_trained(backend, is_packed):
    """Many heads, since over a few numbers PyTorch's largest error may be small by luck."""
    shapes = [(2, 9, 96, 16)] if is_packed else [(2, 9, 32, 16)] * 3
    *frozen, sinks = random(*shapes, (32,), dtype=torch.float32, device=backend.device)
    functions = (F.packed_flash_attention, packed_reference) if is_packed else (F.flash_attention, attention_reference)
    assert_matches_reference(*map(with_sinks, functions), [*(x.detach() for x in frozen), sinks])


def test_a_sink_of_minus_infinity_gets_no_gradient(backend, path):
    """Not even from the first queries, which see no key."""
    q, k, v = random((1, 9, 1, 16), (1, 4, 1, 16), (1, 4, 1, 16), dtype=torch.bfloat16, device=backend.device)
    sinks = torch.full((1,), -torch.inf, device=backend.device, requires_grad=True)
    outs = F.flash_attention(q, k, v, causal=True, sinks=sinks), F.flash_attention(q, k, v, causal=True)
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out, (q, k, v), q, retain_graph=True)) for out in outs])
    assert torch.autograd.grad(outs[0], sinks, q)[0].item() == 0


def test_a_sink_among_distant_scores(kernels, path):
    """Backward then sums each row again. The first column adds exactly 2048 to every score."""
    q, k, v = (x.detach() for x in random(*[(1, 20, 1, 16)] * 3, dtype=torch.float16, device=kernels.device))
    lifted = [x.index_fill(3, torch.tensor(0, device=x.device), size) for x, size in ((q, 64), (k, 128))]
    q[..., 0], sinks = 0, torch.tensor([3.0], device=kernels.device)
    outs = F.flash_attention(*lifted, v.requires_grad_(), sinks=sinks + 2048), F.flash_attention(q, k, v, sinks=sinks)
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out, v, k)) for out in outs], rtol=0, atol=2e-3)


def test_the_packed_op_s_derivatives(backend):
    inputs = random((1, 4, 4, 3), (2,), dtype=torch.float64, device=backend.device)
    attend = with_sinks(F.packed_flash_attention, kv_heads=1, causal=True, return_lse=True)
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


def test_the_packed_op_compiles(device):
    torch.compiler.reset()
    compiled = torch.compile(with_sinks(F.packed_flash_attention), fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = random((2, 9, 6, 16), (2,), dtype=torch.float32, device=device)
    assert_matches_reference(compiled, with_sinks(packed_reference), inputs)


def test_a_block_passes_sinks_on(device):
    block = partial(fastops.nn.TransformerBlock(32, 2).to(device), torch.randn(2, 5, 32, device=device))
    sinks = torch.tensor([-torch.inf, 1.0], device=device, requires_grad=True)
    torch.testing.assert_close(block(sinks=sinks - 100), block())
    assert torch.autograd.grad(block(sinks=sinks).square().sum(), sinks)[0].ne(0).tolist() == [False, True]
