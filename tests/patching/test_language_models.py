"""Each Hugging Face family, patched against stock, in training."""

import copy
import gc
from functools import partial
from unittest import mock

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
from tests.patching.language_models import (
    VOCABULARY,
    every_family,
    loss_on,
    packed_batch,
    padded_batch,
    plain_batch,
    tiny_model,
    tokens,
    transformers,
)


@every_family
@pytest.mark.parametrize("make_batch", [plain_batch, padded_batch, packed_batch])
def test_loss_and_gradients(family, make_batch, device):
    stock = tiny_model(family, device)
    with falls_back():
        assert_trains_alike(patched_copy(stock, strict=True), stock, loss_on(make_batch(device)))


@every_family
def test_our_ops_do_the_work(family, device):
    model, batch = patched_copy(tiny_model(family, device)), plain_batch(device)
    called = ops_called(lambda: model(**batch))
    expected = ["flash_attention", "summarize_logits"]
    expected += ["layer_norm", "linear_activation"] if family == "gpt2" else ["rms_norm", "linear_gate", "rope"]
    assert [
        part for part in expected if not any(name.startswith("fastops::") and part in name for name in called)
    ] == []
    assert not {"aten::linear", "aten::cross_entropy_loss"} & called
    assert ("FastopsNormedMlp" in called) == (family in ("llama", "mistral", "qwen2", "qwen3"))


@every_family
def test_accumulation_over_uneven_micro_batches(family, device):
    stock, ids = tiny_model(family, device), tokens(device, batch=5)
    counts = torch.tensor([1, 3, 0, 5, 7], device=device)
    labels = ids.masked_fill(torch.arange(12, device=device) > counts[:, None], -100)

    def accumulate(model):
        parts = zip(ids.split(1), labels.split(1), strict=True)
        return sum(model(x, labels=y, num_items_in_batch=counts.sum()).loss for x, y in parts)

    whole = results_of(stock, loss_on({"input_ids": ids, "labels": labels}))
    assert_same(results_of(patched_copy(stock), accumulate), whole)


@torch.no_grad()
def test_left_padding_and_later_tokens_reach_no_logit(device):
    stock, ids = tiny_model("llama", device).eval(), tokens(device, 2, 8)
    model, mask = patched_copy(stock), torch.ones_like(ids)
    mask[0, :5] = 0
    logits = model(ids, attention_mask=mask).logits
    assert_same(logits[0, 5:], stock(ids[:1, 5:]).logits[0])
    assert_same(logits[1], stock(ids[1:]).logits[0])
    ids[:, -1] = ids[:, -1] % (VOCABULARY - 1) + 1
    edited = model(ids, attention_mask=mask).logits
    assert_same(edited[:, 5:-1], logits[:, 5:-1], relative_error=1e-6)
    assert edited[:, -1].ne(logits[:, -1]).any(-1).all()


ATTENTION = {"fastops::flash_attention", "fastops::packed_flash_attention_forward"}


@every_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(family, reentrant, device):
    stock = tiny_model(family, device)
    model = patched_copy(stock)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    run = loss_on(padded_batch(device))
    with falls_back():
        assert_trains_alike(model, stock, run)
    loss = run(model)
    assert ATTENTION & ops_called(loss.backward), "nothing was computed again"


@every_family
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16"])
def test_half_precision(family, weights, device):
    """Over several batches, since the error of a head's norm comes from a few tokens, and in one batch is luck."""
    stock, batches = tiny_model(family, device).to(weights), [padded_batch(device) for _ in range(4)]

    def results(model, autocast):
        def run(model, batch):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                return model(**batch).loss

        each = [results_of(model, partial(run, batch=batch)) for batch in batches]
        return {name: torch.stack([one[name] for one in each]) for name in each[0]}

    exact = results(copy.deepcopy(stock).float(), False)
    ours, peer = (results(model, weights == torch.float32) for model in (patched_copy(stock), stock))
    assert_gradients_as_accurate(ours, peer, exact)


def test_float16_weights_under_bfloat16_autocast(device):
    stock, batch = tiny_model("llama", device).half(), plain_batch(device)
    run = torch.autocast(device, torch.bfloat16)(loss_on(batch))
    exact = results_of(copy.deepcopy(stock).float(), loss_on(batch))
    assert_gradients_as_accurate(results_of(patched_copy(stock), run), results_of(stock, run), exact)


def with_lora(model, targets, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@every_family
@pytest.mark.parametrize("on_head", [False, True])
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora(family, on_head, patch_first, device):
    targets = (["c_attn", "c_fc"] if family == "gpt2" else ["q_proj", "v_proj", "up_proj"]) + ["lm_head"] * on_head
    base = tiny_model(family, device)
    model = with_lora(patched_copy(base) if patch_first else copy.deepcopy(base), targets)
    if not patch_first:
        assert ("base_model.model" in fastops.patch(model).left) == on_head
    assert_trains_alike(model, with_lora(base, targets), loss_on(padded_batch(device)))


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_module_that_peft_saves_still_follows_the_adapter_switch(patch_first, device):
    base, batch = tiny_model("llama", device), plain_batch(device)
    options = {"targets": ["q_proj"], "modules_to_save": ["input_layernorm"]}
    models = [with_lora(start, **options) for start in ((patched_copy if patch_first else copy.deepcopy)(base), base)]
    if not patch_first:
        fastops.patch(models[0])
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.data *= 2 if "modules_to_save" in name else 1
    model, stock = copy.deepcopy(models[0]), models[1]
    assert repr(model) == repr(stock)
    assert_trains_alike(model, stock, loss_on(batch))
    with model.disable_adapter(), stock.disable_adapter():
        assert_same(model(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize("trained", ["embed_tokens", "layernorm", "k_proj", "gate_proj", "down_proj", "lm_head"])
def test_training_only_some_parameters(trained, device):
    stock = tiny_model("qwen2", device)
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_trains_alike(patched_copy(stock), stock, loss_on(plain_batch(device)))


@pytest.mark.parametrize(
    "changes",
    [
        {"mlp_bias": True, "attention_bias": True},
        {"hidden_act": "relu2"},
        {"hidden_act": "gelu", "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
        {"is_causal": False},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_configurations(changes, device):
    stock = tiny_model("llama", device, **changes)
    assert_trains_alike(patched_copy(stock), stock, loss_on(padded_batch(device)))


def test_a_model_s_own_overlay_is_honoured(device):
    stock = tiny_model("gemma3_text", device, use_bidirectional_attention=True)
    assert_trains_alike(patched_copy(stock), stock, loss_on(padded_batch(device)))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_four_dimensional_mask_is_honoured(family, device):
    stock, hidden = tiny_model(family, device), torch.rand(3, 1, 12, 12, device=device).tril(-1) > 0.5
    mask = hidden * torch.finfo(torch.float32).min
    assert_trains_alike(patched_copy(stock), stock, loss_on(plain_batch(device), attention_mask=mask))


@pytest.mark.parametrize("family", [name for name in fastops.patching.rule.FAMILIES if name != "custom"])
def test_any_family_of_rules_can_be_skipped(family):
    stock = tiny_model("qwen3")
    model = copy.deepcopy(stock)
    assert family not in fastops.patch(model, skip=[family], strict=True).replaced.values()
    assert_trains_alike(model, stock, loss_on(padded_batch("cpu")))


def test_packing_inside_a_graph_takes_a_dense_mask(monkeypatch):
    monkeypatch.setattr("fastops.patching.huggingface.masks.is_capturing", lambda device: True)
    stock, run = tiny_model("mistral"), loss_on(packed_batch("cpu"))
    model = patched_copy(stock)
    assert "aten::nonzero" not in ops_called(lambda: run(model))
    assert_trains_alike(model, stock, run)


def test_boundaries_from_the_flattening_collator_hold_beside_a_cache(device):
    stock = tiny_model("mistral", device)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": tokens("cpu", 1, length)[0].tolist()} for length in (4, 9, 2)])
    batch = {key: value.to(device) if isinstance(value, torch.Tensor) else value for key, value in batch.items()}
    ours = results_of(patched_copy(stock), loss_on(batch, use_cache=True))
    assert_same(ours, results_of(stock, loss_on(batch, use_cache=False)))


def test_a_model_that_had_flash_attention_still_packs_by_position_beside_a_cache(device):
    stock, batch = tiny_model("llama", device), packed_batch(device)
    model = copy.deepcopy(stock)
    model.config._attn_implementation = "flash_attention_2"
    fastops.patch(model)
    assert_same(results_of(model, loss_on({**batch, "use_cache": True})), results_of(stock, loss_on(batch)))
    fastops.unpatch(model)
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_the_arguments_of_the_loss(family, device):
    stock, batch = tiny_model(family, device), plain_batch(device)
    model, shifted = patched_copy(stock), tokens(device)
    for options in (
        {"shift_labels": shifted, "num_items_in_batch": 50},
        {"shift_labels": shifted[:, :4].contiguous(), "logits_to_keep": 4},
        {"shift_labels": shifted[:, :2].contiguous(), "logits_to_keep": torch.tensor([7, 1], device=device)},
        {"ignore_index": int(batch["labels"][0, 3])},
    ):
        assert_trains_alike(model, stock, loss_on(batch, **options))
    assert_trains_alike(model, stock, lambda m: m(**batch, return_dict=False)[0].mul_(3))


def test_a_loss_function_of_the_user_s_is_kept():
    model, batch = tiny_model("llama"), plain_batch("cpu")
    late = patched_copy(model)
    model.loss_function = late.loss_function = lambda logits, **_: logits.mean()
    with falls_back("computes its logits, because its loss is no plain cross-entropy"):
        assert_trains_alike(late, model, loss_on(batch))


def test_hidden_states_and_hooks_see_what_they_did(device):
    stock, batch, seen = tiny_model("llama", device), plain_batch(device), []
    model = patched_copy(stock)
    for each in (model, stock):
        each.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, output: 2 * output)
        each.model.layers[1].self_attn.o_proj.register_forward_hook(lambda module, args, output: seen.append(output))
    outputs = [each(**batch, output_hidden_states=True) for each in (model, stock)]
    assert_same(*seen)
    assert_same(*[torch.stack(output.hidden_states) for output in outputs])


@every_family
def test_attention_weights_are_the_stock_ones(family):
    stock, ids = tiny_model(family), tokens("cpu")
    weights = [each(ids, output_attentions=True).attentions for each in (patched_copy(stock), stock)]
    assert_same(*map(torch.stack, weights))


def test_gpt2_drops_attention_weights_in_training_only(device):
    model, ids = patched_copy(tiny_model("gpt2", device, attn_pdrop=0.5)), tokens(device)
    assert not torch.equal(model(ids).logits, model(ids).logits)
    assert torch.equal(model.eval()(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_a_plain_batch_is_not_searched_for_packing(family, device):
    """That search waits for the GPU."""
    stock, batch = tiny_model(family, device, use_cache=False), plain_batch(device)
    with mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None) as search:
        loss = patched_copy(stock)(**batch).loss
        assert not search.called
        torch.testing.assert_close(loss, stock(**batch).loss)
        assert search.called


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_step_leaves_no_more_than_stock_to_the_garbage_collector(is_checkpointed):
    """A cycle would hold activations until the collector next runs. Some versions of torch leave a few objects."""

    def garbage_of(model):
        if is_checkpointed:
            model.gradient_checkpointing_enable()
        results_of(model, run)
        gc.collect()
        results_of(model, run)
        assert not fastops.nn.fusable._answers
        return gc.collect()

    stock, run = tiny_model("llama"), loss_on(padded_batch("cpu"))
    assert garbage_of(patched_copy(stock)) <= garbage_of(stock)
