"""A model announces every family that its step runs, so that a cold cache builds once."""

import json
import sys
from functools import partial

import pytest
import torch

import fastops
from benchmarks import cold_start
from fastops import functional as F
from fastops.models import GPT, CifarResNet, GPTConfig, ResNet
from fastops.ops.core.registry import Operator
from fastops.toolchain import families, loader

pytestmark = pytest.mark.cpu
HEAVY = {"gemm", "attention", "conv", "moe", "lora", "float8"}
TOKENS = torch.arange(32).view(2, 16)


def gpt(**options):
    model = GPT(GPTConfig(64, 16, 1, 32, 2, **options))
    return model, lambda: model(TOKENS, TOKENS)


def cnn(make):
    model = make()
    return model, lambda: F.cross_entropy(model(torch.randn(2, 3, 32, 32)), TOKENS[0, :2])


def patched_resnet():
    model = pytest.importorskip("torchvision").models.resnet18()
    fastops.patch(model)
    return model, lambda: model(torch.randn(2, 3, 32, 32)).sum()


def patched_from_timm(name):
    model = pytest.importorskip("timm").create_model(name)
    fastops.patch(model)
    return model, lambda: model(torch.randn(2, 3, 160, 160)).sum()


def patched_language_model(kind="llama", lora=False, float8=None, **sizes):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2} | sizes
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=1, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    fastops.patch(model, float8=float8)
    return model, lambda: model(input_ids=TOKENS, labels=TOKENS).loss


MODELS = {
    "gpt2": gpt,
    "llama": partial(gpt, style="llama", dropout=0.1),
    "resnet": partial(cnn, partial(ResNet, (1, 1, 1, 1), bottleneck=True, width=8)),
    "cifar": partial(cnn, partial(CifarResNet, width=8)),
    "torchvision": patched_resnet,
    "transformers": patched_language_model,
    "lora": partial(patched_language_model, lora=True),
    "float8": partial(
        patched_language_model, float8=True, hidden_size=1024, intermediate_size=1024, num_attention_heads=8
    ),
    "mixtral": partial(patched_language_model, "mixtral", num_key_value_heads=2),
    "bert": partial(patched_language_model, "bert", is_decoder=True),
    "experts": partial(gpt, experts=4),
    "vit": partial(patched_from_timm, "test_vit"),
    "convnext": partial(patched_from_timm, "test_convnext"),
    "efficientnet": partial(patched_from_timm, "test_efficientnet"),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_step_runs_what_was_expected(monkeypatch, make):
    used, dispatch = set(), Operator.run
    monkeypatch.setattr(loader, "_expected", set())
    monkeypatch.setattr(Operator, "run", lambda op, *args: (used.add(op.family), dispatch(op, *args))[1])
    model, forward = make()
    optimizer = fastops.optim.AdamW(model.parameters())
    expected = set(loader._expected)
    with torch.autocast("cpu", torch.bfloat16):
        loss = forward()
    loss.backward()
    optimizer.step()
    assert used - {None} <= expected <= set(families())
    assert used & HEAVY == expected & HEAVY


def test_a_lone_layer_expects_nothing(monkeypatch):
    monkeypatch.setattr(loader, "_expected", set())
    fastops.nn.RMSNorm(8)(torch.randn(2, 8))
    assert not loader._expected


@pytest.mark.slow
def test_the_cold_start_benchmark_has_a_dry_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["cold_start", "--device", "cpu", "--out", str(tmp_path)])
    cold_start.main()
    report = json.loads((tmp_path / "cold_start.json").read_text())
    assert report["first_step_seconds"] < report["process_seconds"] and report["longest_units"] == {}
