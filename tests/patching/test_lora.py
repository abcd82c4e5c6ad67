"""PEFT's LoRA, folded into our products. Every adapter here has a B that is not zero."""

import copy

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
from tests.patching.language_models import loss_on, padded_batch, plain_batch, tiny_model, tokens

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ALL = "all-linear"


def adapted(family, device, targets=ALL, dtype=torch.float32, *, patch_first=False, changes=None, **options):
    """The patched model, and the stock one."""
    base = tiny_model(family, device, **changes or {}).to(dtype)
    models = []
    for start in ((patched_copy if patch_first else copy.deepcopy)(base), base):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            target_modules=targets, init_lora_weights=False, **{"r": 4, "lora_alpha": 6, **options}
        )
        models.append(peft.get_peft_model(start, config))
    if not patch_first:
        fastops.patch(models[0])
    return models


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "olmo2", "phi3", "gpt_neox", "gpt2"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_every_adapter_is_folded(family, patch_first, device):
    (model, stock), run = adapted(family, device, patch_first=patch_first), loss_on(padded_batch(device))
    with falls_back():
        assert_trains_alike(model, stock, run)
    called = ops_called(lambda: run(model))
    assert "fastops::lora_pack" in called
    assert "aten::linear" not in called or (family, patch_first) == ("gpt2", True)  # Its attention calls its layers.
    assert family != "llama" or {"FastopsNormedQkvWithLora", "FastopsNormedMlpWithLora"} <= called


OPTIONS = {
    "rsLoRA": {"r": 16, "lora_alpha": 16, "use_rslora": True},
    "each layer's own rank and scale": {"rank_pattern": {"k_proj": 1, "up_proj": 70}, "alpha_pattern": {"v_proj": 30}},
    "only keys and gates": {"targets": ["k_proj", "gate_proj"]},
    "only the last layers": {"targets": ["o_proj", "up_proj", "down_proj"]},
    "trained biases": {"bias": "all", "changes": {"attention_bias": True, "mlp_bias": True}},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_options(options, device):
    model, stock = adapted("llama", device, **OPTIONS[options])
    with falls_back():
        assert_trains_alike(model, stock, loss_on(padded_batch(device)))


@pytest.mark.parametrize("trained", ["lora_A", "lora_B", "layers.0.", "v_proj.lora_B", "base_layer", "proj"])
def test_training_only_some_parameters(trained, device):
    model, stock = adapted("llama", device)
    for each in (model, stock):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_(trained in name)
    assert_trains_alike(model, stock, loss_on(plain_batch(device)))


def test_merging_and_disabling_after_patch(device):
    (model, stock), run = adapted("llama", device), loss_on(plain_batch(device))
    expected = run(stock)
    with stock.disable_adapter():
        base = run(stock)
    assert abs(base - expected) > 1e-3
    for change in ("merge_adapter", "merge_adapter", "unmerge_adapter", "merge_adapter"):
        getattr(model, change)()
        with falls_back():
            assert_same(run(model), expected)
    for _ in ("merged", "unmerged"):
        with model.disable_adapter():
            assert_same(run(model), base)
    assert_same(run(model.merge_and_unload()), expected)


def test_a_scale_that_changes_is_heeded(device):
    (model, stock), run = adapted("llama", device), loss_on(plain_batch(device))
    run(model)
    for each in (model, stock):
        each.base_model.model.model.layers[1].mlp.up_proj.scale_layer(5.0)
    assert_trains_alike(model, stock, run)


@pytest.mark.parametrize("wide", ["adapters", "norms and embeddings too"])
def test_a_bfloat16_base_with_float32_adapters(wide, device):
    (model, stock), batch = adapted("llama", device, dtype=torch.bfloat16), padded_batch(device)
    for each in (model, stock) if wide != "adapters" else ():
        for name, parameter in each.named_parameters():
            parameter.data = parameter.data.float() if "norm" in name or "embed" in name else parameter.data
    run = torch.autocast(device, torch.bfloat16, enabled=wide != "adapters")(loss_on(batch))
    with falls_back():
        ours = results_of(model, run)
    assert {gradient.dtype for gradient in ours.values()} == {torch.float32}
    assert_gradients_as_accurate(ours, results_of(stock, run), results_of(copy.deepcopy(stock).float(), loss_on(batch)))


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_s_backward_has_the_masks_of_its_forward(family, is_checkpointed, device):
    (model, _), batch = adapted(family, device, dtype=torch.float64, lora_dropout=0.5), plain_batch(device)
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def run(model):
        torch.manual_seed(2)
        return model(batch["input_ids"], use_cache=False).logits.sin().sum()

    with falls_back():
        gradients = results_of(model, run)
    steps = {name: 1e-6 * torch.randn_like(grad) for name, grad in gradients.items() if name != "loss"}
    ends = []
    for sign in (1, -2):
        for name, step in steps.items():
            model.get_parameter(name).data += sign * step
        ends.append(run(model).item())
    assert ends[0] - ends[1] == pytest.approx(
        2 * sum((gradients[name] * steps[name]).sum().item() for name in steps), 1e-5
    )
    assert abs(run(model) - run(model.eval())) > 1e-2


def test_dropout_spares_the_base_layer(device):
    (model, stock), run = adapted("llama", device, lora_dropout=1.0), loss_on(plain_batch(device))
    with stock.disable_adapter():
        assert_same(run(model), run(stock))


UNKNOWN = {
    "its adapter is a Dora": {"use_dora": True},
    "its adapter has a bias": {"lora_bias": True, "changes": {"mlp_bias": True}},
}


@pytest.mark.parametrize("reason", UNKNOWN)
def test_what_we_do_not_know_runs_peft_s_layer_and_the_rest_stays_fused(reason, device):
    model, stock = adapted("llama", device, ["up_proj"], layers_to_transform=[0], **UNKNOWN[reason])
    with pytest.warns(fastops.FallbackWarning, match=reason):
        assert_trains_alike(model, stock, run := loss_on(plain_batch(device)))
    assert "FastopsNormedMlp" in ops_called(lambda: run(model))


def test_several_adapters_and_a_hook_on_one(device):
    (model, stock), run = adapted("llama", device), loss_on(plain_batch(device))
    for each in (model, stock):
        each.base_model.model.model.layers[0].mlp.up_proj.lora_B["default"].register_forward_hook(
            lambda *call: 3 * call[2]
        )
    assert_trains_alike(model, stock, run)
    for each in (model, stock):
        torch.manual_seed(3)
        each.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        each.set_adapter("other")
    assert_trains_alike(model, stock, run)
    for each in (model, stock):
        each.base_model.set_adapter(["default", "other"])
    assert_trains_alike(model, stock, run)
    names, ids = ["default", "__base__", "other"], tokens(device)
    assert_same(*[each.eval()(ids, adapter_names=names).logits for each in (model, stock)])


def test_generate(device):
    model, stock = [each.eval() for each in adapted("qwen2", device)]
    ids, options = tokens(device, 2, 4), {"max_new_tokens": 5, "do_sample": False}
    with falls_back():
        assert torch.equal(
            *[each.generate(input_ids=ids, attention_mask=ids > 0, **options) for each in (model, stock)]
        )


def test_a_second_derivative():
    (model, stock), batch = adapted("llama", "cpu"), plain_batch("cpu")

    def run(model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return sum(grad.square().sum() for grad in torch.autograd.grad(model(**batch).loss, trained, create_graph=True))

    assert_trains_alike(model, stock, run)


def test_a_frozen_weight_keeps_nothing_for_its_gradient():
    def kept_by(model):
        storages, own = {}, {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = model(ids, labels=ids).loss
        return sum(size for address, size in storages.items() if address not in own), loss

    ids, sizes = tokens("cpu", 8, 64), {"hidden_size": 256, "intermediate_size": 1024}
    only_queries, _ = kept_by(adapted("llama", "cpu", ["q_proj"], changes=sizes)[0])
    everything, _ = kept_by(patched_copy(tiny_model("llama", **sizes)))
    hidden_values = 2 * ids.numel() * 1024 * 4  # which only a trained down_proj needs
    assert only_queries < everything - hidden_values / 2  # The adapters keep a little.
