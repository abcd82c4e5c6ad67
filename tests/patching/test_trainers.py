"""TRL's trainers and Lightning, with a patched model and with the stock one."""

import copy
import warnings

import pytest
import torch

import fastops
from tests.missing import skip_except_in_ci
from tests.patching.comparison import assert_same, falls_back, ops_called, patched_copy
from tests.patching.language_models import VOCABULARY, tiny_model, tokens, transformers

pytestmark = pytest.mark.slow
STEPS = 20


def library(name):
    try:
        return __import__(name)
    except ImportError:
        skip_except_in_ci(f"{name} is not installed")


def tokenizer():
    tokenizers = library("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def texts(seed):
    lengths = torch.randint(2, 9, (16,), generator=(generator := torch.Generator().manual_seed(seed))).tolist()
    return [
        "".join(f" {word}" for word in torch.randint(3, VOCABULARY, (n,), generator=generator).tolist())
        for n in lengths
    ]


def share_of_even_words(completions, **_):
    return [sum(int(word) % 2 == 0 for word in text.split()) / 6 for text in completions]


def trainer_for(kind, model, folder, device, *, has_lora=False, steps=STEPS, **options):
    trl, datasets = library("trl"), library("datasets")
    columns = {"SFT": ["prompt", "completion"], "DPO": ["prompt", "chosen", "rejected"]}.get(kind, ["prompt"])
    data = datasets.Dataset.from_dict({column: texts(seed) for seed, column in enumerate(columns)})
    options |= {"max_steps": steps, "per_device_train_batch_size": 4, "logging_steps": 1, "optim": "sgd"}
    options |= {"learning_rate": 0.05, "use_cpu": device == "cpu", "bf16": False, "disable_tqdm": True}
    extra = {"peft_config": library("peft").LoraConfig(r=4, target_modules="all-linear")} if has_lora else {}
    if kind == "GRPO":
        options |= {"num_generations": 4, "max_completion_length": 6, "temperature": 0.8, "beta": 0.05 * has_lora}
        extra["reward_funcs"] = share_of_even_words
    if kind == "DPO" and not has_lora:
        extra["ref_model"] = copy.deepcopy(model)
    arguments = getattr(trl, f"{kind}Config")(str(folder), report_to="none", save_strategy="no", **options)
    arguments._n_gpu = min(arguments.n_gpu, 1)
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), **extra
    )


def logs_of(trainer):
    """Each number that it logs, at each step."""
    trainer.train()
    rows = trainer.state.log_history[:-1]
    return {
        name: torch.tensor([float(row[name]) for row in rows])
        for name in rows[0]
        if "time" not in name and rows[0][name] is not None
    }


def assert_same_logs(ours, theirs):
    assert ours.keys() == theirs.keys() and theirs["grad_norm"].max() > 0
    for name in theirs:
        torch.testing.assert_close(
            ours[name], theirs[name], rtol=1e-3, atol=2e-5, msg=lambda text, n=name: f"{n}: {text}"
        )


@pytest.mark.parametrize(("kind", "family"), [("SFT", "llama"), ("DPO", "gemma2"), ("GRPO", "cohere")])
@pytest.mark.parametrize("has_lora", [False, True])
def test_twenty_steps_give_the_stock_losses_and_metrics(kind, family, has_lora, device, tmp_path):
    stock = tiny_model(family, eos_token_id=2)
    options = {"has_lora": has_lora, **({"use_weighting": True} if kind == "DPO" and not has_lora else {})}
    with warnings.catch_warnings():
        warnings.simplefilter("error", fastops.FallbackWarning)
        ours = logs_of(trainer_for(kind, patched_copy(stock), tmp_path, device, **options))
    assert len(ours["loss"]) == STEPS
    assert_same_logs(ours, logs_of(trainer_for(kind, stock, tmp_path, device, **options)))


@pytest.mark.parametrize("when", ["before the trainer", "after the trainer", "never", "without the loss"])
def test_whose_head_runs(when, tmp_path):
    fastops.patch(other := tiny_model("llama"))
    model = tiny_model("llama", eos_token_id=2)
    if when in ("before the trainer", "without the loss"):
        fastops.patch(model, skip=["loss"] * (when == "without the loss"))
    trainer = trainer_for("SFT", model, tmp_path, "cpu", has_lora=True, steps=1)
    if when == "after the trainer":
        fastops.patch(trainer.model, strict=True)
    called = ops_called(trainer.train)
    assert ("fastops::summarize_log_probs" in called) == when.endswith("trainer") and other is not model
    assert when != "never" or not any(name.startswith("fastops::") for name in called)


def test_a_head_that_has_changed_or_is_asked_for_more_is_left(monkeypatch):
    trl, model, ids = library("trl"), patched_copy(tiny_model("llama")), tokens("cpu")
    trl.trainer.add_fused_lm_head(model)
    expected = model(ids, labels=ids, fused_lm_head=True).log_probs
    with falls_back("runs TRL's own head, because it was given support_ids or score_ids"):
        assert_same(
            model(ids, labels=ids, fused_lm_head=True, score_ids=ids[..., None]).score_log_probs[..., 0], expected
        )
    function = trl.trainer.utils._ChunkedLogProbFunction.stock
    forward = function.forward
    monkeypatch.setattr(function, "forward", staticmethod(lambda ctx, hidden, *rest: forward(ctx, 0 * hidden, *rest)))
    with falls_back("not the code that we know"):
        assert model(ids, labels=ids, fused_lm_head=True).log_probs.std() < 1e-6


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
def test_distillation(beta, device):
    library("trl")
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    stock, teacher = tiny_model("llama", device), tiny_model("qwen2", device, hidden_size=48)
    ids = tokens(device)

    def results(student):
        hidden = [each.model(ids).last_hidden_state for each in (student, teacher)]
        loss, entropy, _ = _chunked_divergence_loss(
            *hidden, student.lm_head.weight, teacher.lm_head.weight, ids > 9, beta=beta, temperature=2.0
        )
        grads = torch.autograd.grad(loss, [student.lm_head.weight, student.model.norm.weight])
        return {"loss": loss, "entropy": entropy, "head": grads[0], "norm": grads[1]}

    model = patched_copy(stock)
    assert_same(results(model), results(stock))
    assert "fastops::divergence_into" in ops_called(lambda: results(model))


def test_lightning_trains_a_model_in_the_eval_mode_that_it_was_loaded_in():
    lightning = library("lightning")

    class Tuning(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.losses = model, []

        def training_step(self, ids):
            self.losses.append(loss := self.model(ids, labels=ids).loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    stock, batches = tiny_model("llama").eval(), torch.utils.data.DataLoader(tokens("cpu", 8), batch_size=2)
    ours, theirs = Tuning(patched_copy(stock)), Tuning(stock)
    fit = lambda module: lightning.Trainer(max_steps=4, barebones=True, accelerator="cpu").fit(module, batches)  # noqa: E731
    assert "fastops::summarize_logits" in ops_called(lambda: fit(ours))
    fit(theirs)
    assert_same(torch.stack(ours.losses), torch.stack(theirs.losses))


def test_trainer_s_evaluation_without_metrics_makes_no_logits(tmp_path):
    from tests.patching.test_logits import computes_logits

    stock, rows = tiny_model("llama"), [{"input_ids": ids, "labels": ids} for ids in tokens("cpu", 4)]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True)
    ours, theirs = [transformers.Trainer(each, arguments, eval_dataset=rows) for each in (patched_copy(stock), stock)]
    assert not computes_logits(ours.evaluate)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-5)
