import json
import re
import sys

import pytest
import torch

from tests.patching.language_models import tiny_model, transformers
from tests.patching.test_trainers import texts, tokenizer

pytest.importorskip("trl")

from examples import sft_dpo

pytestmark = pytest.mark.slow

LINES = [json.dumps({"prompt": prompt, "chosen": " 5 6 7", "rejected": " 8 9"}) for prompt in texts(0)]


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    tokenizer().save_pretrained(tmp_path / "model")
    tiny_model("llama", eos_token_id=2).save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for state in ("AcceleratorState", "PartialState"):
        monkeypatch.setattr(f"accelerate.state.{state}._shared_state", {})

    def run(text, *arguments):
        (tmp_path / "data[1].jsonl").write_bytes((text or "").encode())
        common = ["--model", "model", "--steps", "8", "--batch", "4", *["--data", "data[1].jsonl"] * (text is not None)]
        monkeypatch.setattr(sys, "argv", ["sft_dpo.py", *common, *arguments])
        sft_dpo.main()

    return run


def test_both_stages_learn_as_stock_does_and_save_a_plain_model(device, run_example, capsys):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the example takes the GPU")
    losses = []
    for options in (["--out", "tuned"], ["--out", "stock", "--stock"]):
        run_example("\ufeff" + "\r\n".join(LINES), *options)
        found = re.findall(r"held-out loss: (\S+) before, (\S+) after", capsys.readouterr().out)
        losses.append(torch.tensor([[float(loss) for loss in stage] for stage in found]))
    assert losses[0].shape == (2, 2) and (losses[0][:, 1] < losses[0][:, 0]).all()
    torch.testing.assert_close(*losses, rtol=2e-2 if device == "cuda" else 0, atol=2e-3)
    start, tuned = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("model", "tuned"))
    assert not torch.equal(*[model.model.layers[0].mlp.up_proj.weight for model in (start, tuned)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot train on data"),
        ("no JSON", "cannot train on data"),
        ('{"prompt": "3"}', "cannot train on data.*(chosen|rejected)"),
        (LINES[0], "it needs two records"),
        (LINES[0] + '\n{"prompt": "3", "chosen": "4"}', "record 2 lacks"),
        (None, "has no chat template"),
    ],
)
def test_bad_data_gets_one_line(run_example, text, message):
    with pytest.raises(SystemExit, match=rf"\Asft_dpo: .*{message}.*\Z"):
        run_example(text)
