"""Mixtures of experts from transformers, patched against stock."""

import copy
import warnings

import pytest
import torch

import fastops
from tests.patching.comparison import (
    assert_gradients_as_accurate,
    assert_same,
    assert_trains_alike,
    falls_back,
    ops_called,
    patched_copy,
    results_of,
)
from tests.patching.expert_models import FAMILIES, expert_model, experts_of, routed_tokens
from tests.patching.language_models import loss_on, padded_batch, plain_batch, transformers

FUSED, IN_HALVES = "fastops::expert_gate_forward", "calls its activation between two grouped products"
every_family = pytest.mark.parametrize("family", FAMILIES)


def on_routing(tensors):
    def run(experts):
        x, ids, weights = tensors
        return (experts(x, ids, weights) * torch.arange(x.numel(), device=x.device).view_as(x).cos()).square().sum()

    return run


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@every_family
def test_each_family_trains_as_stock(backend, family, implementation):
    stock = expert_model(family, backend.device, implementation)
    model, run = copy.deepcopy(stock), loss_on(padded_batch(backend.device))
    report = fastops.patch(model)
    assert [name for name, rule in report.replaced.items() if rule == "experts"] == list(experts_of(model))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Experts|.*Moe ", fastops.FallbackWarning)
        ours = results_of(model, run)
    assert_same(ours, results_of(stock, run))
    routers = [name for name in ours if name.endswith(("mlp.gate.weight", "router.weight"))]
    assert routers and all(ours[name].any() for name in routers)
    assert FUSED in ops_called(lambda: run(model))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_the_auxiliary_loss_is_the_model_s_own(family, device):
    stock = expert_model(family, device, output_router_logits=True, router_aux_loss_coef=1.0)
    model, batch = patched_copy(stock), plain_batch(device)
    ours, theirs = model(**batch), stock(**batch)
    assert theirs.aux_loss > 0 and min(logits.min() for logits in theirs.router_logits) < 0
    assert_same(torch.stack(ours.router_logits), torch.stack(theirs.router_logits))
    assert_same(ours.aux_loss, theirs.aux_loss)
    assert_trains_alike(model, stock, loss_on(batch))


def test_gpt_oss_clamps_its_gate(backend):
    stock = next(iter(experts_of(expert_model("gpt_oss", backend.device)).values()))
    stock.gate_up_proj.data *= 12
    tensors = routed_tokens(stock, backend.device)
    passing = (tensors[0] @ stock.gate_up_proj).abs() > stock.limit
    assert 0.2 < passing.float().mean() < 0.8
    with falls_back():
        assert_trains_alike(patched_copy(stock), stock, on_routing(tensors))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_half_precision_is_as_accurate_as_stock(backend, family, autocast):
    stock = next(iter(experts_of(expert_model(family, backend.device)).values())).bfloat16()
    x, ids, weights = routed_tokens(stock, backend.device)

    def results(experts, dtype, casts=False):
        with torch.autocast(backend.device, torch.bfloat16, enabled=casts):
            y = experts.to(dtype)(x.to(dtype), ids, weights.to(dtype))
        assert y.dtype == dtype
        return results_of(experts, lambda _: y.float().square().mean())

    dtype = torch.float32 if autocast else torch.bfloat16
    exact = results(copy.deepcopy(stock), torch.float64)
    assert_gradients_as_accurate(results(patched_copy(stock), dtype, autocast), results(stock, dtype, autocast), exact)


def test_remote_experts_add_nothing(backend):
    stock = next(iter(experts_of(expert_model("mixtral", backend.device)).values()))
    model, (x, ids, weights) = patched_copy(stock), routed_tokens(stock, backend.device)
    is_remote = torch.rand_like(weights) < 0.5
    weights = weights.masked_fill(is_remote, 0)
    ours = results_of(model, on_routing((x, ids.masked_fill(is_remote, stock.num_experts), weights)))
    assert_same(ours, results_of(stock, on_routing((x, ids, weights))))


def other_gates():
    def clamped_late(self, z):
        gate, up = z.chunk(2, dim=-1)
        return self.act_fn(gate).clamp(max=0.1) * up.clamp(-0.1, 0.1)

    def swapped(self, z):
        up, gate = z.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def two_limits(self, z):
        gate, up = z.chunk(2, dim=-1)
        return self.act_fn(gate.clamp(max=0.1)) * up.clamp(-0.2, 0.2)

    def with_a_floor(self, z):
        gate, up = z.chunk(2, dim=-1)
        return self.act_fn(gate.clamp(-0.1, 0.1)) * up.clamp(-0.1, 0.1)

    def written_to(self, z):
        z.mul_(2)
        gate, up = z.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def two_layouts(self, z):
        return self.act_fn(z.chunk(2, dim=-1)[0]) * z[..., 1::2]

    return [clamped_late, swapped, two_limits, with_a_floor, written_to, two_layouts]


@pytest.mark.parametrize("gate", other_gates(), ids=lambda gate: gate.__name__)
@pytest.mark.parametrize("is_set_later", [False, True])
def test_an_unknown_gate_runs_between_the_products(device, monkeypatch, gate, is_set_later):
    stock = next(iter(experts_of(expert_model("olmoe", device, "grouped_mm")).values()))
    run, earlier = on_routing(routed_tokens(stock, device)), patched_copy(stock)
    run(earlier)
    monkeypatch.setattr(type(stock), "_apply_gate", gate)
    model = earlier if is_set_later else patched_copy(stock)
    with falls_back(IN_HALVES):
        assert_trains_alike(model, stock, run)
    called = ops_called(lambda: run(model))
    assert "fastops::grouped_gemm" in called and FUSED not in called


def test_a_gate_s_settings_are_heeded_when_they_change(device):
    stock = next(iter(experts_of(expert_model("gpt_oss", device)).values()))
    model, run = patched_copy(stock), on_routing(routed_tokens(stock, device))
    for limit, alpha in ((7.0, 1.702), (0.3, 1.702), (0.3, 0.5)):
        for each in (model, stock):
            each.limit, each.alpha = limit, alpha
        with falls_back():
            assert_trains_alike(model, stock, run)


def test_a_hook_on_the_activation_still_runs(device):
    stock = next(iter(experts_of(expert_model("mixtral", device)).values()))
    model = patched_copy(stock)
    for each in (model, stock):
        each.act_fn.register_forward_hook(lambda module, args, y: 3 * y)
    with falls_back("it has a hook"):
        assert_trains_alike(model, stock, on_routing(routed_tokens(stock, device)))


def test_experts_without_a_gate(device):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    config = transformers.NemotronHConfig(hidden_size=16, moe_intermediate_size=24, n_routed_experts=4)
    config._experts_implementation = "eager"
    stock = NemotronHExperts(config).to(device)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    with falls_back("it has no gate"):
        assert_trains_alike(patched_copy(stock), stock, on_routing(routed_tokens(stock, device)))


def test_an_implementation_of_the_user_s_is_left(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "mine", lambda experts, x, ids, weights: 2 * x)
    model = patched_copy(next(iter(experts_of(expert_model("mixtral")).values())))
    model.config._experts_implementation = "mine"
    x, ids, weights = routed_tokens(model, "cpu")
    with falls_back("mine, is not one of transformers' own"):
        assert torch.equal(model(x, ids, weights), 2 * x)


def test_a_flag_that_we_lack_is_left(monkeypatch):
    from fastops.patching.huggingface.internals import OTHER_EXPERT_FLAGS

    monkeypatch.setitem(OTHER_EXPERT_FLAGS, "has_post_expert_norm", False)
    experts = next(iter(experts_of(expert_model("mixtral")).values()))
    experts.has_post_expert_norm = True
    assert fastops.patch(experts).left == {"": "has_post_expert_norm=True is not supported"}


def test_unpatch_and_skip_leave_the_experts_to_pytorch():
    stock, run = expert_model("qwen3_moe"), loss_on(plain_batch("cpu"))
    undone = patched_copy(stock)
    fastops.unpatch(undone)
    for model in (undone, patched_copy(stock, skip=["experts"])):
        assert FUSED not in ops_called(lambda model=model: run(model))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_patched_experts_compile_whole(family, device):
    stock = next(iter(experts_of(expert_model(family, device)).values()))
    model, run = patched_copy(stock), on_routing(routed_tokens(stock, device))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same(results_of(model, lambda _: run(compiled)), results_of(stock, run))
    assert FUSED in ops_called(lambda: run(compiled))


def test_a_step_is_captured_and_repeats_bit_for_bit(gpu):
    stock, batch = expert_model("qwen3_moe", "cuda").bfloat16(), plain_batch("cuda")
    histories = []
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS, under the router, would ask for a setting.
    try:
        for is_captured in (False, False, True):
            model = patched_copy(stock)
            optimizer = fastops.optim.AdamW(model.parameters(), lr=1e-2)

            def step(ids, model=model, optimizer=optimizer):
                loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                return loss.detach()

            run = fastops.capture(step, batch["input_ids"], state=[model, optimizer]) if is_captured else step
            losses = [run(batch["input_ids"].roll(turn)) for turn in range(4)]
            histories.append([*losses, *model.parameters()])
    finally:
        torch.use_deterministic_algorithms(False)
    for other in histories[1:]:
        assert all(map(torch.equal, histories[0], other))
