"""transformers' experts, found in the graph."""

import pytest
import torch

import fastops
from tests.backend.running import check, compiled, normal, reasons, rewrites, traced
from tests.patching.comparison import assert_gradients_as_accurate, assert_same, ops_called, results_of
from tests.patching.expert_models import FAMILIES, expert_model, experts_of, routed_tokens
from tests.patching.language_models import loss_on, plain_batch
from tests.patching.test_experts import FUSED, on_routing, other_gates

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")]


def some_experts(family):
    torch.manual_seed(0)
    return next(iter(experts_of(expert_model(family, implementation="grouped_mm")).values()))


def compare(experts, run, how=compiled, **settings):
    """Gives the ops that the compiled call runs."""
    fast = how(experts, fullgraph=True, **settings)
    assert_same(results_of(experts, lambda _: run(fast)), results_of(experts, run))
    return ops_called(lambda: run(fast))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_as_in_eager_mode(family):
    model, run = expert_model(family, implementation="grouped_mm"), loss_on(plain_batch("cpu"), use_cache=False)
    fast = compiled(model)
    assert_same(results_of(model, lambda _: run(fast)), results_of(model, run))
    assert rewrites()["experts"] == len(experts_of(model)) and FUSED in ops_called(lambda: run(fast))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("how", [compiled, traced])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_known_gate_is_fused(family, how, dynamic):
    experts = some_experts(family)
    experts.gate_up_proj.data *= 12
    assert FUSED in compare(experts, on_routing(routed_tokens(experts, "cpu")), how, dynamic=dynamic)
    assert rewrites().keys() == {"experts"}  # Dynamo may trace again, to fix a float.


@pytest.mark.skipif(torch.__version__ < "2.11", reason="transformers reads an address there, which no compiler can")
def test_in_half_precision_it_is_as_accurate_as_eager_mode():
    """Only there does transformers call torch's own grouped product."""
    experts = some_experts("gpt_oss").bfloat16()
    x, ids, weights = routed_tokens(experts, "cpu")

    def results(call, dtype):
        return results_of(
            experts.to(dtype), lambda _: call(x.to(dtype), ids, weights.to(dtype)).float().square().mean()
        )

    ours, peer = results(compiled(experts, fullgraph=True), torch.bfloat16), results(experts, torch.bfloat16)
    ours, peer = [{name: each.clone() for name, each in side.items()} for side in (ours, peer)]
    experts.config._experts_implementation = "eager"
    assert_gradients_as_accurate(ours, peer, results(experts, torch.float64))
    assert rewrites() == {"experts": 1}


@pytest.mark.parametrize("gate", other_gates(), ids=lambda gate: gate.__name__)
@pytest.mark.parametrize("how", [compiled, traced])
def test_an_unknown_gate_stays_between_the_products(monkeypatch, gate, how):
    experts = some_experts("olmoe")
    monkeypatch.setattr(type(experts), "_apply_gate", gate)
    called = compare(experts, on_routing(routed_tokens(experts, "cpu")), how)
    assert rewrites()["experts"] == 1 and "fastops::grouped_gemm" in called and FUSED not in called


def test_remote_experts_add_nothing():
    experts = some_experts("gpt_oss")
    experts._is_expert_parallel = True
    x, ids, weights = routed_tokens(experts, "cpu")
    ids[::3, 0], weights[::3, 0] = experts.num_experts, 0
    assert FUSED in compare(experts, on_routing((x, ids, weights)))


def test_an_input_may_be_overwritten_afterwards():
    experts = some_experts("mixtral").requires_grad_(False)
    x, ids, weights = routed_tokens(experts, "cpu")

    def function(x, weights, up):
        y = torch.func.functional_call(experts, {"gate_up_proj": up}, (x, ids, weights))
        return y + x.mul_(2)

    inputs = [each.clone().requires_grad_() for each in (x, weights, experts.gate_up_proj)]
    assert check(function, *inputs, tolerance=1e-5)["experts"] == 1


def by_hand(x, up, down, weights, ids, *, divisor=2, low=0, dim=1, descending=False, shows_rows=False):
    experts, slots = torch.sort(ids.reshape(-1), **{"descending": True} if descending else {})
    rows = x[slots // divisor]
    ends = torch.cumsum(torch.histc(experts.float(), bins=4, min=low, max=3), dim=0, dtype=torch.int32)
    gate, value = torch.ops.transformers.grouped_mm_fallback(rows, up, offs=ends).chunk(2, dim=-1)
    outputs = torch.ops.transformers.grouped_mm_fallback(torch.nn.functional.silu(gate) * value, down, offs=ends)
    unsorted = torch.empty_like(outputs).index_copy_(0, slots, outputs)
    y = (unsorted.view(6, 2, 8) * weights).sum(dim=dim).to(x.dtype)
    return (y, rows) if shows_rows else y


NEAR_MISSES = [{"divisor": 3}, {"low": -1}, {"dim": 0}, {"descending": True}, {"shows_rows": True}]


@pytest.mark.parametrize("change", [{}, *NEAR_MISSES, {"weights": (6, 2, 8)}, {"weights": (2, 1)}], ids=str)
def test_what_only_looks_like_it_is_left(change):
    options, ids = {name: change[name] for name in change if name != "weights"}, torch.randint(4, (6, 2))
    inputs = normal(6, 8), normal(4, 8, 12), normal(4, 6, 8), normal(*change.get("weights", (6, 2, 1)))
    assert ("experts" in check(lambda *tensors: by_hand(*tensors, ids, **options), *inputs)) == (not change)


def test_it_can_be_skipped():
    experts = some_experts("mixtral")
    run = on_routing(routed_tokens(experts, "cpu"))
    assert FUSED not in compare(experts, run, options={"inductor": False, "skip": ["experts"]})
    assert not fastops.backend.report().rewritten and "failed" not in reasons()
