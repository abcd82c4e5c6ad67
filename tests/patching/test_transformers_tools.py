"""Patched models in generate, Trainer and save_pretrained, and with pretrained weights."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch

import fastops
from tests.patching.comparison import (
    assert_same,
    assert_trains_alike,
    falls_back,
    fuses_loss,
    ops_called,
    patched_copy,
    runs_our_ops,
)
from tests.patching.language_models import (
    every_family,
    loss_on,
    padded_batch,
    plain_batch,
    tiny_model,
    tokens,
    transformers,
)


@every_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(family, cache, device):
    stock = tiny_model(family, device).eval()
    model, options = patched_copy(stock), {"max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    for length in (3, 8):  # The window fills during decoding, or in the prompt.
        ids, mask = tokens(device, 2, length), torch.ones(2, length, dtype=torch.long, device=device)
        mask[0, :2] = 0
        with falls_back():
            ours, theirs = (each.generate(ids, attention_mask=mask, **options) for each in (model, stock))
        assert torch.equal(ours.sequences, theirs.sequences)
        assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))


# transformers counts a sliding layer's tokens on the host, so such a model is compiled again with a dynamic count.
@pytest.mark.parametrize(("family", "compilations"), [("llama", 1), ("mistral", 2)])
@pytest.mark.slow
def test_decoding_with_a_static_cache_compiles_no_more_than_it_must(family, compilations, device):
    torch._dynamo.reset()
    stock, ids = tiny_model(family, device, num_hidden_layers=1).eval(), tokens(device, 2, 2)
    model, options = patched_copy(stock), {"max_new_tokens": 4, "do_sample": False, "attention_mask": ids > 0}
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    settings = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    settings._compile_all_devices = True
    ours = model.generate(ids, cache_implementation="static", compile_config=settings, **options)
    assert torch.equal(ours, stock.generate(ids, **options))
    assert len(graphs) == compilations


@every_family
@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_a_prompt_in_pieces(family, is_static, device):
    stock, ids = tiny_model(family, device).eval(), tokens(device)
    model = patched_copy(stock)
    cache = transformers.StaticCache(model.config, 16) if is_static else transformers.DynamicCache(config=model.config)
    pieces = [model(piece.contiguous(), past_key_values=cache).logits for piece in ids.split([2, 4, 1, 5], 1)]
    assert_same(torch.cat(pieces, 1), stock(ids).logits)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_continuous_batching_gives_the_stock_tokens_and_ours_comes_back(attention):
    stock, prompts = tiny_model("llama").eval(), [[5, 9, 3, 8], [7, 2]]
    stock.set_attn_implementation(attention)
    model = patched_copy(stock)

    def generate(model):
        settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
        cache = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        results = model.generate_batch(prompts, settings, continuous_batching_config=cache, progress_bar=False)
        return sorted(result.generated_tokens for result in results.values())

    expected = generate(stock)
    assert generate(model) == expected and list(map(len, expected)) == [4, 4]
    assert "fastops::flash_attention" in ops_called(torch.no_grad()(lambda: model(tokens("cpu"))))


def test_layers_that_peft_has_replicated():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], layer_replication=[(0, 2), (1, 2)])
    stock = peft.get_peft_model(tiny_model("llama"), config)
    model, run = patched_copy(stock), loss_on(padded_batch("cpu"))
    with falls_back():
        assert_trains_alike(model, stock, run)


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_device_map_s_hooks_call_our_layers_and_can_be_removed(patch_first):
    accelerate = pytest.importorskip("accelerate")
    stock, run = tiny_model("llama"), loss_on(padded_batch("cpu"))
    model = accelerate.dispatch_model(
        (patched_copy if patch_first else copy.deepcopy)(stock), {"": "cpu"}, force_hooks=True
    )
    assert fastops.patch(model).replaced["model.layers.0.mlp.up_proj"] == "linear"
    assert_trains_alike(copy.deepcopy(model), stock, run)
    called = ops_called(lambda: run(model))
    assert any("flash_attention" in name for name in called) and "aten::linear" not in called
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert "FastopsNormedMlp" in ops_called(lambda: run(model))
    fastops.unpatch(model)
    assert not runs_our_ops(lambda: run(model))


def train(model, folder, data, device, resume=None):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=device == "cpu",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, compute_metrics=lambda p: {"mean": float(p.predictions.mean())}
    )
    trainer.train(resume)
    return trainer


def uneven_rows():
    rows = enumerate(tokens("cpu", 8))
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(12) < n, -100), "unused": "text"} for n, x in rows]


@every_family
@pytest.mark.slow
def test_trainer_trains_evaluates_and_resumes(family, device, tmp_path):
    stock, data = tiny_model(family), uneven_rows()
    model, resumed = patched_copy(stock), patched_copy(stock)
    trainers = train(model, tmp_path / "ours", data, device), train(stock, tmp_path / "stock", data, device)
    assert_same(model.state_dict(), stock.state_dict())
    ours, theirs = (trainer.evaluate(data) for trainer in trainers)
    assert [ours["eval_loss"], ours["eval_mean"]] == pytest.approx([theirs["eval_loss"], theirs["eval_mean"]], abs=1e-4)
    train(resumed, tmp_path / "resumed", data, device, resume=str(tmp_path / "ours" / "checkpoint-2"))
    assert_same(resumed.state_dict(), model.state_dict())


def test_accelerate_can_wrap_and_unwrap_the_forward(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    stock, batch = tiny_model("llama"), plain_batch("cpu")
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    monkeypatch.setattr(accelerate.state.PartialState, "_shared_state", {})
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model, undone = accelerator.prepare(patched_copy(stock), patched_copy(stock))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert fuses_loss(lambda: model(**batch))
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert fuses_loss(lambda: model(**batch))
    assert_trains_alike(model, stock, loss_on(batch))
    fastops.unpatch(undone)
    assert not runs_our_ops(lambda: undone(**batch))


RELOAD = """
import pathlib, sys, torch, transformers
for folder in pathlib.Path(sys.argv[1]).iterdir():
    ids, expected = torch.load(folder / "expected.pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=1e-4)
assert "fastops" not in sys.modules
"""


@pytest.mark.slow
def test_save_pretrained_reloads_without_fastops(tmp_path):
    for family in every_family.args[1]:
        model, ids = patched_copy(tiny_model(family)).eval(), tokens("cpu")
        model.save_pretrained(tmp_path / family)
        assert "fastops" not in (tmp_path / family / "config.json").read_text()
        torch.save((ids, model(ids).logits), tmp_path / family / "expected.pt")
    subprocess.run([sys.executable, "-c", RELOAD, tmp_path], check=True)


@every_family
def test_unpatch_gives_the_stock_model_back(family):
    stock, batch = tiny_model(family), plain_batch("cpu")
    model = patched_copy(stock)
    assert fastops.patch(model).replaced == fastops.patch(copy.deepcopy(stock)).replaced
    fastops.unpatch(model)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
    assert model.config._attn_implementation == "eager"
    assert torch.equal(model(**batch).logits, stock(**batch).logits)


def test_a_model_that_shares_the_config_is_untouched():
    model = tiny_model("llama")
    other = type(model)(model.config)
    fastops.patch(model)
    assert other.config._attn_implementation == "eager"
    assert model.config is model.model.layers[1].self_attn.config and model.config._attn_implementation == "fastops"


def test_ties_and_an_earlier_optimizer_survive():
    model = tiny_model("gpt2")
    before, keys = list(model.parameters()), list(model.state_dict())
    stock, run = copy.deepcopy(model), loss_on(plain_batch("cpu"))
    optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in (model, stock)]
    fastops.patch(model)
    assert type(model) is transformers.GPT2LMHeadModel and model.lm_head.weight is model.transformer.wte.weight
    assert list(map(id, model.parameters())) == list(map(id, before)) and list(model.state_dict()) == keys
    assert_trains_alike(model, stock, run)
    for optimizer in optimizers:
        optimizer.step()
    assert_same(model.state_dict(), stock.state_dict())


def test_a_pickled_model_is_still_patched():
    stock, batch = tiny_model("qwen3"), plain_batch("cpu")
    model = pickle.loads(pickle.dumps(patched_copy(stock)))
    with falls_back():
        assert_trains_alike(model, stock, loss_on(batch))
    assert fuses_loss(lambda: model(**batch))


def test_another_head_on_a_known_backbone():
    stock, ids = transformers.LlamaForSequenceClassification(tiny_model("llama").config), tokens("cpu")
    run = loss_on({"input_ids": ids, "labels": torch.tensor([0, 1, 1])})
    assert_trains_alike(patched_copy(stock, strict=True), stock, run)


def test_an_unknown_version_of_transformers_is_left_with_the_reason(monkeypatch):
    model = tiny_model("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    report = fastops.patch(model)
    assert "this is 4.57.1" in report.left["model.norm"] and report.replaced["lm_head"] == "linear"


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
@pytest.mark.slow
def test_pretrained_logits(name):
    hub = pytest.importorskip("huggingface_hub")
    try:  # One request, which is not retried, finds out whether there is a network.
        if not hub.try_to_load_from_cache(name, "model.safetensors"):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=5)
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is Paris, and", return_tensors="pt")
    expected = model(**text).logits
    fastops.patch(model, strict=True)
    assert_same(model(**text).logits, expected)
