"""The report names what stays on PyTorch, and patch names a card that we have never run on."""

import pytest
import torch
from torch import nn

import fastops
from fastops.patching import cards
from tests.patching.language_models import tiny_model


def halve(x):
    return x / 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.relu = nn.Linear(8, 24), nn.ReLU()

    def forward(self, x):
        return self._mix(*self.relu(self.qkv(x)).chunk(3, -1)).softmax(-1) + halve(x)

    def _mix(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k.transpose(0, 1), v)


class Arranger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.dropout = nn.ModuleList([Attention()]), nn.Dropout()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.flatten(1))
        return self.dropout(x).view(len(x), -1)


def test_a_module_s_own_work_is_named_and_counted_but_is_not_left():
    report = fastops.patch(Arranger(), strict=True)
    assert str(report).splitlines()[0] == "fastops.patch replaced 3 of 4 modules"
    assert str(report).splitlines()[-2:] == [
        "Own work stays on PyTorch:",
        "    1 Attention (layers.0): its forward runs scaled_dot_product_attention, softmax, /, +",
    ]


def test_a_rule_that_its_layers_hold_back_is_not_counted():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
    report = fastops.patch(peft.get_peft_model(tiny_model("llama"), config))
    assert "of its self_attn.q_proj: its adapter is a Dora" in report.on_pytorch["base_model.model.model.layers.0"]
    assert "LlamaDecoderLayer" not in str(report).partition("Own work")[0]


@pytest.mark.parametrize(("card", "count"), [("NVIDIA H100 80GB HBM3", 0), ("NVIDIA H200", 0), ("NVIDIA L40S", 1)])
def test_an_untried_card_is_named_once(card, count, monkeypatch, recwarn):
    monkeypatch.setattr(cards, "_seen", set())
    monkeypatch.setattr(cards, "when_cuda_starts", lambda action: action())
    for name, answer in {"is_available": True, "device_count": 2, "get_device_name": card}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    fastops.patch(nn.ReLU()), fastops.patch(nn.ReLU())
    assert [card in str(each.message) and "fastops.compare" in str(each.message) for each in recwarn] == [True] * count
