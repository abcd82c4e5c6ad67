"""The FP8 flag at each door, and with the tools that training uses."""

import copy
import io
from collections import Counter

import pytest
import torch
from torch import nn

import fastops
from fastops.models import GPT, GPTConfig
from fastops.monitor.recording import recorded_work
from fastops.nn import float8
from tests.backend.running import EAGER, compiled
from tests.ops.float8_reference import RECIPES, distance
from tests.patching.comparison import assert_same, falls_back, patched_copy, results_of
from tests.patching.language_models import VOCABULARY, loss_on, plain_batch, tiny_model, tokens

pytestmark = pytest.mark.float8

every_recipe = pytest.mark.parametrize("recipe", RECIPES)
LEAST_SIZE = float8.LEAST_SIZE


@pytest.fixture(autouse=True)
def tiny_layers_count(monkeypatch):
    monkeypatch.setattr(float8, "LEAST_SIZE", 8)


def counted(model, run):
    """Its results, and how many products of each kind ran in FP8."""
    with recorded_work() as calls:
        results = results_of(model, run)
    names = {str(op): len(work) for op, work in calls.items()}
    return results, Counter({name: count for name, count in names.items() if "float8_linear" in name})


def assert_near(ours, stock):
    """As near as e4m3's three bits allow through a few layers, and not so near that it could be 16 bits."""
    assert ours.keys() == stock.keys() and distance(ours["loss"], stock["loss"]) < 0.02
    everything = [torch.cat([side[name].flatten() for name in stock if name != "loss"]) for side in (ours, stock)]
    assert 0.02 < distance(*everything) < 0.35
    assert all(distance(ours[name], grad) < 0.6 for name, grad in stock.items() if grad.dim() == 2)


def small_gpt(device, style="llama", **options):
    return GPT(GPTConfig(VOCABULARY, 12, layers=2, width=64, heads=2, style=style), **options).to(device)


def gpt_loss(device):
    ids = tokens(device)
    return lambda model: model(ids, ids)


@every_recipe
@pytest.mark.parametrize(
    ("family", "products"), [("llama", 14), ("qwen3", 14), ("gpt2", 12), ("phi3", 14), ("olmo2", 20), ("gpt_neox", 12)]
)
def test_every_layer_in_the_report_runs_in_fp8(device, recipe, family, products):
    stock, run = tiny_model(family, device, initializer_range=0.05), loss_on(plain_batch(device))
    model = copy.deepcopy(stock)
    report = fastops.patch(model, float8=recipe)
    assert set(report.float8.values()) == {recipe} and "In FP8:" in repr(report)
    assert set(report.not_float8.values()) == {"it is an embedding", "it is the head"}
    assert_same(model.state_dict(), stock.state_dict(), 0)
    with falls_back():
        ours, calls = counted(model, run)
    assert calls.total() == 2 * products
    assert_near(ours, results_of(stock, run))


@every_recipe
@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_our_gpt_under_autocast(backend, recipe, style):
    stock, run = (
        small_gpt(backend.device, style),
        torch.autocast(backend.device, torch.bfloat16)(gpt_loss(backend.device)),
    )
    model = small_gpt(backend.device, style, float8=recipe)
    model.load_state_dict(stock.state_dict())
    ours, calls = counted(model, run)
    assert calls.total() == 2 * (12 if style == "gpt2" else 14)
    assert_near(ours, results_of(stock, run))
    assert torch.equal(run(patched_copy(stock, float8=recipe)), ours["loss"])


def test_experts_and_torch_s_attention_stay_and_the_layers_beside_them_do_not(device):
    gpt = GPT(GPTConfig(VOCABULARY, 12, layers=1, width=64, heads=2, experts=4)).to(device)
    report = fastops.patch(gpt, float8=True)
    assert list(report.float8) == ["blocks.0.attention.qkv", "blocks.0.attention.out"]
    assert counted(gpt, gpt_loss(device))[1].total() == 6
    x = torch.randn(2, 5, 32, device=device, requires_grad=True)
    for dropout, norm_first in ((0.0, True), (0.0, False), (0.1, True)):
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True, norm_first=norm_first)
        model = nn.Sequential(layer).to(device)
        assert list(fastops.patch(model, float8=True).float8) == ["0.linear1", "0.linear2"]
        assert counted(model, lambda model: model(x).sum())[1].total() == 6


def test_the_report_says_what_stays_and_why(monkeypatch):
    monkeypatch.setattr(float8, "LEAST_SIZE", LEAST_SIZE)
    sizes = {"hidden_size": 1024, "head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 1}
    with torch.device("meta"):
        model = tiny_model("llama", "meta", **sizes, intermediate_size=256, num_hidden_layers=1)
        mixture = nn.ModuleDict({"gate": nn.Linear(4096, 4096), "experts": nn.ModuleList([nn.Linear(768, 768)])})
        own = nn.Sequential(mixture, nn.Conv1d(4, 4, 1), nn.Linear(768, 768).double(), nn.Linear(768, 1000))
    report = fastops.patch(model, float8=True)
    assert [name.split(".")[-1] for name in report.float8] == ["q_proj", "k_proj", "v_proj", "o_proj"]
    assert report.not_float8["model.layers.0.mlp.up_proj"] == "it is too small to gain"
    report = fastops.patch(own, float8="rowwise")
    assert report.float8 == {"0.experts.0": "rowwise"}
    reasons = ["it is a router", "it is no linear layer", "it is in float64", "it is the head"]
    assert list(report.not_float8.values()) == reasons
    fastops.unpatch(own)
    assert fastops.patch(own, float8=True, skip="linear").not_float8["0.experts.0"] == "it is not patched"


def test_a_sequential_and_a_lone_layer(device):
    stock = nn.Sequential(*[each for _ in range(3) for each in (nn.Linear(32, 32), nn.GELU())], nn.Linear(32, 32))
    x = torch.randn(9, 32, device=device, requires_grad=True)
    for model, layers in ((stock.to(device), 3), (stock[0], 1)):
        assert counted(patched_copy(model, float8=True), lambda model: model(x).sum())[1].total() == 3 * layers


def test_inference_unpatching_and_the_flag_switch_it_off(device):
    stock, ids = tiny_model("llama", device), tokens(device)
    model, plain = patched_copy(stock, float8=True), patched_copy(stock)
    with torch.no_grad():
        assert not torch.equal(model(ids).logits, plain(ids).logits)
        assert torch.equal(model.eval()(ids).logits, plain.eval()(ids).logits)
    twin = copy.deepcopy(model.train())
    assert torch.equal(twin(ids).logits, model(ids).logits)
    fastops.patch(twin)
    assert torch.equal(twin(ids).logits, model(ids).logits)
    fastops.patch(twin, float8=False)
    assert torch.equal(twin(ids).logits, plain(ids).logits)
    fastops.unpatch(model)
    assert not any(float8.FLOAT8 in vars(module) for module in model.modules())


def test_the_profiler_measures_the_ceiling_of_fp8(gpu):
    x = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    with fastops.profile() as profile:
        fastops.functional.linear(x, x, float8=True)
    (row,) = [row for row in profile.rows if "float8_linear" in row.name]
    assert row.flops == 2 * 2048**3 and 0 < row.of_ceiling < 1.5


def test_bad_flags_and_old_cards_change_nothing(monkeypatch):
    model = tiny_model("llama")
    with pytest.raises(ValueError, match="patch: float8 is 'e5m2'; expected True, False"):
        fastops.patch(model, float8="e5m2")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    check = float8.check_card
    monkeypatch.setattr(float8, "check_card", lambda op, _: check(op, torch.device("cuda", 0)))
    with pytest.raises(RuntimeError, match=r"compute capability 8.9 or later, and A100 has 8.0"):
        fastops.patch(model, float8=True)
    assert "forward" not in vars(model.model.layers[0])


@every_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device, recipe, reentrant):
    model, run = patched_copy(tiny_model("llama", device, use_cache=False), float8=recipe), loss_on(plain_batch(device))
    expected = results_of(model, run)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results_of(model, run), expected)


@every_recipe
def test_micro_batches_add_up(device, recipe):
    model, runs = small_gpt(device, float8=recipe), [gpt_loss(device) for _ in range(2)]
    first, second = [results_of(model, run) for run in runs]
    expected = {name: first[name] + second[name] for name in first if name != "loss"}
    assert any("accumulate" in name for name in counted(model, lambda m: (runs[0](m).backward(), runs[1](m))[1])[1])
    assert_same({name: parameter.grad for name, parameter in model.named_parameters()}, expected)


@every_recipe
@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(device, recipe, patch_first):
    peft = pytest.importorskip("peft")
    models, run = (
        [base := tiny_model("llama", device, initializer_range=0.05), copy.deepcopy(base)],
        loss_on(plain_batch(device)),
    )
    if patch_first:
        fastops.patch(models[0], float8=recipe)
    for place, model in enumerate(models):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        models[place] = peft.get_peft_model(model, config)
    if not patch_first:
        assert len(fastops.patch(models[0], float8=recipe).float8) == 14
    ours, calls = counted(models[0], run)
    assert calls.total() == 2 * 9 - 1  # The first layer's input needs no gradient.
    assert_near(ours, results_of(models[1], run))


def training_step(model):
    optimizer = fastops.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    def step(ids):
        loss = model(ids, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, optimizer


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@every_recipe
def test_a_resume_is_exact_and_capture_replays_it(device, recipe, deterministic):
    batches, model, file = [tokens(device) for _ in range(4)], small_gpt(device, float8=recipe), io.BytesIO()
    step, optimizer = training_step(model)
    step(batches[0])
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    expected = [step(ids) for ids in batches[1:]]
    for captures in (False, True):
        resumed = small_gpt(device, float8=recipe)
        step, optimizer = training_step(resumed)
        for part, state in zip((resumed, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
            part.load_state_dict(state)
        step = fastops.capture(step, batches[0], state=[resumed, optimizer]) if captures else step
        assert_same(torch.stack([step(ids) for ids in batches[1:]]), torch.stack(expected), 0)
        assert_same(resumed.state_dict(), model.state_dict(), 0)


@every_recipe
@pytest.mark.slow
def test_compile_and_export_keep_the_recipe(device, recipe):
    model, ids = small_gpt(device, float8=recipe), tokens(device)
    expected = results_of(model, lambda model: model(ids, ids))
    torch.compiler.reset()
    traced = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(results_of(model, lambda _: traced(ids, ids)), expected)
    assert_same(torch.export.export(model, (ids,)).module()(ids), model(ids))


@every_recipe
@pytest.mark.parametrize("options", [EAGER, pytest.param({}, marks=pytest.mark.slow)], ids=["eager", "inductor"])
def test_the_backend_s_option(device, recipe, options):
    stock, batch = tiny_model("llama", device, initializer_range=0.05, use_cache=False).bfloat16(), plain_batch(device)
    model = compiled(stock, {**options, "float8": recipe})
    assert_near(results_of(stock, lambda _: model(**batch).loss), results_of(stock, loss_on(batch)))
    report = fastops.backend.report()
    assert Counter(entry.what for entry in report.float8) == {"stacked": 2, "linear": 2, "mlp": 2}
    assert {entry.reason for entry in report.not_float8} == {"it is the head"}
    with pytest.raises(Exception, match="the option \"float8\" is 'int8'"):
        compiled(stock, {**EAGER, "float8": "int8"})(**batch)
