"""Float32 attention on tensor cores: as accurate as PyTorch's, unless torch allows TF32."""

from functools import partial

import pytest
import torch

from fastops import functional as F
from tests.cases.attention import attention_reference
from tests.ops.comparison import assert_matches_reference, gradients, leaves, to_double


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def qkv(queries, keys, size, device):
    return [torch.randn(1, length, 1, size, device=device, requires_grad=True) for length in (queries, keys, keys)]


def packed(q, k, v):
    return F.packed_flash_attention(torch.cat([q, k, v], 2))


def drop_in(*inputs):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def relative_errors(attend, inputs):
    upstream, results = [torch.randn_like(inputs[0])], []
    for function, tensors in ((attend, inputs), (attention_reference, leaves(inputs, to_double))):
        out = function(*tensors)
        results.append((out, *gradients(out, tensors, upstream)))
    return [((ours - exact).norm() / exact.norm()).item() for ours, exact in zip(*results, strict=True)]


@pytest.mark.parametrize("path", ["sm80", "simt"])
@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 2.0, "return_lse": True}], ids=str)
@pytest.mark.parametrize("size", [4, 36, 128, 132, 256])
def test_float32_accuracy(kernels, monkeypatch, path, size, options):
    monkeypatch.setenv("FASTOPS_PATH", path)
    inputs = qkv(70, 83, size, kernels.device)
    assert_matches_reference(partial(F.flash_attention, **options), partial(attention_reference, **options), inputs)


def test_truncation_does_not_build_up_over_many_keys(kernels):
    """Values of one sign would show it, as an output that is too small."""
    q, k, v = qkv(16, 4096, 32, kernels.device)
    out, exact = F.flash_attention(q, k, v + 3), attention_reference(q.double(), k.double(), v.double() + 3)
    assert (out / exact).mean().item() == pytest.approx(1, abs=3e-7)


@pytest.mark.parametrize("place", range(3))
def test_a_nan_of_all_ones_reaches_the_output(kernels, place):
    """It is the NaN that a GPU makes, and rounding it as an integer carries into the sign."""
    inputs = [x.detach() for x in qkv(1, 5, 8, kernels.device)]
    inputs[place].view(torch.int32)[0, 0, 0, 0] = 2**31 - 1
    assert F.flash_attention(*inputs)[0, 0, 0, 0].isnan()


@pytest.mark.parametrize("attend", [F.flash_attention, packed, drop_in])
@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_tf32_only_where_torch_allows_it(kernels, request, attend, size):
    if kernels.name == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    inputs = qkv(40, 40, size, kernels.device)
    assert max(relative_errors(attend, inputs)) < 1e-6
    request.getfixturevalue("tf32")
    assert all(1e-4 < error < 1e-3 for error in relative_errors(attend, inputs))


@pytest.mark.parametrize("attend", [F.flash_attention, packed])
def test_backward_keeps_forward_s_precision(kernels, request, attend):
    inputs = qkv(20, 20, 32, kernels.device)
    out = attend(*inputs)
    repeat = partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
    before = repeat()
    request.getfixturevalue("tf32")
    assert all(map(torch.equal, repeat(), before))
