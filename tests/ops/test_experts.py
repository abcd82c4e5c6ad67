"""Grouped products and the expert layer, beyond what the case table checks."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from fastops import functional as F
from fastops.ops.experts.routing import sort_by_expert, top_k_experts
from tests.cases.experts import (
    CLAMPED,
    Transposed,
    by_depth,
    by_rows,
    experts,
    grouped_mm_reference,
    moe_reference,
    unusual_gate,
)
from tests.cases.spec import Random
from tests.ops.comparison import assert_matches_reference, gradients, leaves, to_double, upstream_for
from tests.tolerance import GRADIENT_FACTOR, assert_as_accurate

PLANS = ["wide,1,1", "wide,1,2", "ping_pong,1,1", "ping_pong,1,2"]
every_path = pytest.mark.parametrize("path", ["sm90", "sm80", "simt"])
# Odd and even numbers of tiles, so that a cluster's blocks lie in one group, in two, and past the last.
PROBLEMS = {
    "rows": (F.grouped_mm, grouped_mm_reference, by_rows([300, 0, 17, 256, 1], 328, 264, rest=4, bias=(5, 264))),
    "depth": (F.grouped_mm, grouped_mm_reference, by_depth([330, 0, 64, 3], 264, 200, rest=4)),
    "halves": (F.moe, moe_reference, experts(200, 328, 136, 2, 2, biased=True)),
    "interleaved": (F.moe, moe_reference, experts(140, 264, 200, 3, 3, kind=Transposed, interleaved=True)),
}


def check(op, reference, sample, dtype, device):
    tensors, call = sample.make(dtype, device)
    assert_matches_reference(partial(call, op), partial(call, reference), tensors)


def results_of(op, tensors, upstream):
    tensors = leaves(tensors)
    y = op(*tensors)
    return [y, *gradients(y, tensors, upstream)]


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_tile_and_cluster(kernels, monkeypatch, problem, plan):
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", plan)
    check(*PROBLEMS[problem], torch.bfloat16, kernels.device)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_tf32_is_used_if_it_is_allowed(kernels, problem):
    op, reference, sample = PROBLEMS[problem]
    tensors, call = sample.make(torch.float32, kernels.device)
    upstream = upstream_for(call(reference, *tensors))
    exact = results_of(partial(call, reference), leaves(tensors, to_double), upstream)
    torch.set_float32_matmul_precision("high")
    try:
        ours = results_of(partial(call, op), tensors, upstream)
    finally:
        torch.set_float32_matmul_precision("highest")
    errors = [float(((mine - truth).norm() / truth.norm()).detach()) for mine, truth in zip(ours, exact, strict=True)]
    # TF32 keeps 11 bits, and a gradient passes three products.
    assert max(errors) < 3 * 2**-11 and (errors[0] > 2**-16 or not has_tensor_cores(kernels))


def has_tensor_cores(kernels):
    return kernels.device == "cpu" or torch.cuda.get_device_capability() >= (8, 0)


@every_path
@pytest.mark.parametrize("problem", ["rows", "depth"])
def test_a_float32_result_is_not_rounded(kernels, monkeypatch, problem, path):
    monkeypatch.setenv("FASTOPS_PATH", path)
    tensors, call = PROBLEMS[problem][2].make(torch.bfloat16, kernels.device)
    ours = call(partial(F.grouped_mm, out_dtype=torch.float32), *tensors)
    exact = call(grouped_mm_reference, *leaves(tensors, to_double))
    assert ours.dtype == torch.float32 and (ours - exact).abs().max() < 1e-5 * exact.abs().max()


@pytest.mark.parametrize("form", [by_rows([16, 0, 32], 24, 40), by_depth([16, 0, 32], 24, 40)], ids=["rows", "depth"])
def test_the_results_are_those_of_torch_s_own(device, form):
    tensors, call = form.make(torch.bfloat16, device)
    ours, theirs = call(F.grouped_mm, *tensors), call(torch.nn.functional.grouped_mm, *tensors)
    assert ours.stride() == theirs.stride()
    assert_as_accurate(ours, theirs, call(grouped_mm_reference, *leaves(tensors, to_double)))


@every_path
def test_an_empty_group_gets_a_gradient_of_zeros(backend, monkeypatch, path):
    monkeypatch.setenv("FASTOPS_PATH", path)
    tensors, call = by_rows([162, 0, 2577, 446, 0, 83], 16, 24).make(torch.bfloat16, backend.device)
    torch.full_like(tensors[1], torch.nan)  # The allocator hands this block out next.
    call(F.grouped_mm, *tensors).sum().backward()
    assert tensors[1].grad.flatten(1).any(1).tolist() == [True, False, True, True, False, True]


@every_path
def test_a_group_sees_nothing_of_its_neighbours(kernels, monkeypatch, path):
    """Zero times their NaN would be NaN."""
    monkeypatch.setenv("FASTOPS_PATH", path)
    (x, w, ends), _ = by_rows([5, 70, 9], 40, 24, rest=6).make(torch.bfloat16, kernels.device)
    grad = torch.randn(90, 24).to(x)
    clean = results_of(lambda x, w: F.grouped_mm(x, w, offs=ends), [x, w], [grad])
    for rows in (x.data, grad):
        rows[:5] = rows[75:] = torch.nan
    dirty = results_of(lambda x, w: F.grouped_mm(x, w, offs=ends), [x, w], [grad])
    for ours, expected in zip(dirty[:2], clean, strict=False):
        assert torch.equal(ours[5:75], expected[5:75]) and not ours[84:].any()
    assert torch.equal(dirty[2][1], clean[2][1])


@every_path
@pytest.mark.parametrize("activation", ["silu", unusual_gate])
def test_tokens_of_remote_experts_touch_nothing(backend, monkeypatch, path, activation):
    monkeypatch.setenv("FASTOPS_PATH", path)
    tensors, call = experts(70, 24, 16, 3, 2, biased=True, activation=activation).make(torch.bfloat16, backend.device)
    x, _, _, ids, weights, *_ = tensors
    ids[::2, 0], ids[::2, 1], weights.data[::2, 1] = 3, 40, 0
    grad = torch.randn_like(x)
    clean = results_of(partial(call, F.moe), tensors, [grad])
    x.data[::2] = grad[::2] = torch.nan
    dirty = results_of(partial(call, F.moe), tensors, [grad])
    assert all(map(torch.equal, clean, dirty))
    assert not any(clean[place][::2].any() for place in (0, 1, 4))


def test_every_expert_may_be_remote(backend):
    tensors, call = experts(9, 16, 8, 3, 2, biased=True).make(torch.bfloat16, backend.device)
    tensors[3].fill_(3)
    results = results_of(partial(call, F.moe), tensors, [torch.ones_like(tensors[0])])
    assert len(results) == 7 and not any(each.any() for each in results)


@pytest.mark.parametrize("gate", [{"activation": unusual_gate}, CLAMPED], ids=["function", "fused"])
def test_derivatives_with_remote_experts(backend, gate):
    tensors, call = experts(4, 3, 2, 2, 2, biased=True, ids={"ignored": 2}, **gate).make(torch.float64, backend.device)
    torch.autograd.gradcheck(partial(call, F.moe), tensors, fast_mode=True)
    torch.autograd.gradgradcheck(partial(call, F.moe), tensors, fast_mode=True)


def test_a_value_at_the_limit_has_the_gradient_that_torch_gives_it(backend):
    x = torch.tensor([[2.0, 1.0], [1.0, 2.0], [1.0, -2.0], [3.0, -3.0]], device=backend.device, requires_grad=True)
    up, down = torch.eye(2).to(x)[None], torch.ones(1, 2, 1).to(x)
    routing = torch.zeros(4, 1, dtype=torch.long, device=x.device), torch.ones(4, 1).to(x)
    ours, theirs = [torch.autograd.grad(op(x, up, down, *routing, limit=2).sum(), x) for op in (F.moe, moe_reference)]
    torch.testing.assert_close(ours, theirs)


def test_backward_keeps_only_the_input_the_preactivations_and_the_routing(device):
    tokens, width, hidden, k = 64, 128, 16, 4
    tensors, call = experts(tokens, width, hidden, 8, k).make(torch.bfloat16, device)
    storages = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.setdefault(x.data_ptr(), x), lambda x: x):
        call(F.moe, *tensors)
    new = [x for x in storages.values() if all(x.data_ptr() != given.data_ptr() for given in tensors)]
    assert [x.shape for x in new if x.is_floating_point()] == [(tokens * k, 2 * hidden)]
    assert sum(x.numel() for x in new if not x.is_floating_point()) == 3 * tokens * k + 8


@pytest.mark.parametrize("kind", [Random, Transposed])
def test_a_weight_s_gradient_lies_as_the_weight_does(backend, kind):
    """Or autograd would copy it."""
    for op, sample in (
        (F.moe, experts(20, 16, 24, 3, 2, kind=kind)),
        (F.grouped_mm, by_rows([3, 4], 16, 8, kind=kind)),
    ):
        tensors, call = sample.make(torch.bfloat16, backend.device)
        weights = [x for x in tensors if x.dim() == 3]
        found = torch.autograd.grad(call(op, *tensors).sum(), weights)
        assert [grad.stride() for grad in found] == [weight.stride() for weight in weights]


@pytest.mark.parametrize(("tokens", "k", "count"), [(1, 1, 1), (700, 3, 5), (300, 2, 256), (9000, 8, 33)])
def test_the_sort_is_stable(backend, tokens, k, count):
    ids = torch.randint(count + 1, (tokens, k), device=backend.device)
    ends, rows, slots, token_of_row = sort_by_expert(ids, torch.ones(tokens, k, device=ids.device), count)
    order = ids.flatten().sort(stable=True).indices
    assert torch.equal(slots, order.int()) and torch.equal(token_of_row, slots // k)
    assert torch.equal(ends, ids.flatten().bincount(minlength=count + 1).cumsum(0)[:-1].int())
    assert torch.equal(rows, order.argsort().view(tokens, k).masked_fill(ids == count, -1).int())


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(("count", "k"), [(1, 1), (5, 2), (70, 8), (40, 40)])
def test_top_k_is_torch_s(backend, count, k, normalizes):
    def reference(scores):
        weights = scores.topk(k).values
        return weights / weights.sum(1, keepdim=True) if normalizes else weights

    scores = torch.rand(19, count, device=backend.device).add(0.1).requires_grad_()
    _, ids, chosen = top_k_experts(scores, k, normalizes, 0.5)
    assert torch.equal(ids, scores.topk(k).indices)
    assert torch.equal(chosen, torch.zeros_like(scores).scatter(1, ids, 0.5))
    if count > 1 or not normalizes:  # Otherwise the gradient is rounding alone.
        assert_matches_reference(lambda scores: top_k_experts(scores, k, normalizes, 1.0)[0], reference, [scores])


def test_top_k_names_different_experts_among_ties_and_nan(backend):
    scores = torch.tensor([[1, 1, 1, 1], [0, torch.nan, 2, torch.nan], [-torch.inf] * 4], device=backend.device)
    assert top_k_experts(scores, 3, False, 1.0)[1].tolist() == [[0, 1, 2], [1, 3, 2], [0, 1, 2]]


BAD_VALUES = {
    "a negative id": "F.moe(x, up, down, ids - 1, weights)",
    "a large id with a weight": "F.moe(x, up, down, ids + 3, weights)",
    "falling offsets": "F.grouped_mm(x, up, offs=ids.new_tensor([3, 2]).int())",
    "an offset past the end": "F.grouped_mm(x.T, x, offs=ids.new_tensor([3, 5]).int())",
}
_SETUP = """
x, up, down, weights = [torch.ones(shape, device=device) for shape in ((4, 8), (2, 8, 8), (2, 8, 4), (4, 1))]
ids = torch.zeros(4, 1, dtype=torch.long, device=device)
"""


@pytest.mark.parametrize("fault", BAD_VALUES)
def test_bad_values_stop_the_op(backend, fault):
    program = _SETUP + BAD_VALUES[fault] + ".cpu()"
    if backend.device == "cuda":  # A trap ends the process's use of the GPU.
        program = f"import torch; from fastops import functional as F; device = 'cuda'{program}"
        assert (
            "device-side assert"
            in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
        )
        return
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|must rise|trap"):
        exec(program, {"torch": torch, "F": F, "device": "cpu"})


def test_results_repeat_bit_for_bit(gpu):
    tensors, call = experts(5000, 520, 264, 16, 4, biased=True).make(torch.bfloat16, "cuda")
    upstream = [torch.randn_like(tensors[0])]
    first = results_of(partial(call, F.moe), tensors, upstream)
    for _ in range(10):
        assert all(map(torch.equal, first, results_of(partial(call, F.moe), tensors, upstream)))


def test_a_graph_follows_the_routing_of_each_replay(gpu):
    tensors, call = experts(600, 136, 72, 6, 2).make(torch.bfloat16, "cuda")
    upstream, ids, graph = [torch.randn_like(tensors[0])], tensors[3], torch.cuda.CUDAGraph()
    results_of(partial(call, F.moe), tensors, upstream)
    with torch.cuda.graph(graph):
        replayed = results_of(partial(call, F.moe), tensors, upstream)
    for limit in (7, 1, 3):
        ids.random_(limit)
        graph.replay()
        assert all(map(torch.equal, replayed, results_of(partial(call, F.moe), tensors, upstream)))


def test_more_than_two_billion_elements_between_the_products(gpu):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("it needs 24 GiB")
    (x, up, down, ids, weights), _ = experts(4096, 64, 2048, 4, 2).make(torch.bfloat16, "cuda")
    grad, copies = torch.randn_like(x), 65

    def results(op, x, ids, weights, grad, *matrices):
        return results_of(lambda x, weights: op(x, *matrices, ids, weights), [x, weights], [grad])

    ours = results(F.moe, *[each.repeat(copies, 1) for each in (x, ids, weights, grad)], up, down)
    peer = results(moe_reference, x, ids, weights, grad, up, down)
    exact = results(moe_reference, *leaves([x, ids, weights, grad, up, down], to_double))
    for mine, theirs, truth in zip(ours, peer, exact, strict=True):
        assert torch.equal(mine[: len(x)].repeat(copies, 1), mine)
        assert_as_accurate(mine[-len(x) :], theirs, truth, GRADIENT_FACTOR)
