"""The randomness of dropout. The case table fixes the seed; here torch draws it."""

import sys
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastops import functional as F
from tests.cases.dropout import philox
from tests.ops.comparison import DTYPES

both = pytest.mark.parametrize("op", [F.dropout, F.dropout2d], ids=lambda op: op.__name__)


def ones(device):
    return torch.ones(16, 64, 2, 2, device=device, requires_grad=True)


def test_the_reference_gives_the_published_philox_vector():
    words = philox(0x299F31D0_A4093822, 0x03707344_13198A2E_85A308D3_243F6A88)
    assert int.from_bytes(words, "little") == 0x24126EA1_5001E420_94FDCCEB_D16CFE09


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_drops_its_share_independently(backend, p):
    count = 1 << 17
    dropped = F.dropout(torch.ones(count, device=backend.device), p).eq(0).double()
    deviation = (p * (1 - p) / count) ** 0.5
    assert abs(dropped.mean() - p) < 4 * deviation
    for lag in (1, 2, 4, 8, 2048):
        assert abs(torch.corrcoef(torch.stack([dropped, dropped.roll(lag)]))[0, 1]) < 4 / count**0.5


@both
def test_follows_the_seed_of_torch(backend, op):
    x = ones(backend.device)
    torch.manual_seed(1)
    first, second = op(x), op(x)
    torch.manual_seed(1)
    assert torch.equal(op(x), first) and not torch.equal(first, second)


def test_one_seed_is_one_mask_in_every_dtype(backend):
    seed = torch.tensor([-12345], device=backend.device)
    masks = [F.dropout(torch.ones(1001, dtype=dtype, device=backend.device), seed=seed).eq(0) for dtype in DTYPES]
    assert all(torch.equal(mask, masks[0]) for mask in masks)


@both
def test_stores_no_mask(device, op):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda x: x):
        op(ones(device))
    assert saved == [8]


@both
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_backward_draws_the_same_mask(backend, op, inplace, memory_format):
    x = ones(backend.device)
    h = x.clone(memory_format=memory_format)
    y = op(h, inplace=inplace)
    y.backward(torch.ones(y.shape, device=y.device))
    assert torch.equal(x.grad, y) and y.stride() == h.stride() and (y is h) == inplace
    assert y.unique().tolist() == [0, 2]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_mask(device, compiled, reentrant):
    def run(x):
        return checkpoint(F.dropout, x, use_reentrant=reentrant)

    torch.compiler.reset()
    x = ones(device)
    y = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and y.unique().tolist() == [0, 2]


def test_compiled_code_does_not_depend_on_which_modules_are_imported(device, monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(F.dropout, fullgraph=True, backend="aot_eager")
    monkeypatch.delitem(sys.modules, "torch.onnx", raising=False)
    compiled(ones(device))
    monkeypatch.setitem(sys.modules, "torch.onnx", object())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(ones(device)).unique().tolist() == [0, 2]


def test_compile_keeps_two_calls_apart(device):
    twice = torch.compile(lambda x: (F.dropout(x), F.dropout(x)), fullgraph=True, backend="aot_eager")
    assert not torch.equal(*twice(ones(device)))


@both
def test_each_replay_of_a_graph_draws_anew(gpu, op):
    step = partial(op, x := ones("cuda"))
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
        (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    graph.replay()
    first = y.clone()
    graph.replay()
    assert torch.equal(grad, y) and not torch.equal(y, first)
