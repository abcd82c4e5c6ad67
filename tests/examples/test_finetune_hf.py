import re
import sys

import pytest
import torch

from tests.patching.language_models import tiny_model, transformers

pytest.importorskip("peft")

from examples import finetune_hf

pytestmark = pytest.mark.slow

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven"]


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: index + 1 for index, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    tiny_model("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(WORDS * 20))
    monkeypatch.chdir(tmp_path)
    # Trainer leaves its choice of device and precision in these.
    for state in ("AcceleratorState", "PartialState"):
        monkeypatch.setattr(f"accelerate.state.{state}._shared_state", {})

    def run(*arguments):
        common = ["--model", "model", "--data", "text", "--steps", "16", "--batch", "2", "--length", "16"]
        common += ["--encoding", "utf-8"]
        monkeypatch.setattr(sys, "argv", ["finetune_hf.py", *common, *arguments])
        finetune_hf.main()

    return run


@pytest.mark.parametrize("options", [[], ["--lora", "4"]], ids=["full", "lora"])
def test_it_learns_and_saves_a_plain_model(options, device, run_example, capsys):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the example takes the GPU")
    run_example("--out", "tuned", *options)
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", output).groups())
    assert "fastops.patch replaced" in output and after < before
    start, tuned = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("model", "tuned"))
    assert not torch.equal(*[model.model.layers[0].mlp.up_proj.weight for model in (start, tuned)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "model"], "model is in use"),
        (["--data", "absent"], "cannot train on absent: No such file"),
        (["--model", "./absent"], "cannot load ./absent"),
        (["--length", "100"], "has 160 tokens, and --length 100 needs 200"),
    ],
)
def test_a_bad_option_gets_one_line(run_example, arguments, message):
    with pytest.raises(SystemExit, match=rf"\Afinetune_hf: .*{message}.*\Z"):
        run_example(*arguments)
