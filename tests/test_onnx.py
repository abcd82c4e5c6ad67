"""ONNX gets PyTorch's operations: a patched model's stock layers, and our ops' plain implementations."""

import pytest
import torch
from onnx.reference import ReferenceEvaluator

from fastops.models import GPT, GPTConfig, ResNet
from tests.patching.comparison import assert_same, patched_copy
from tests.patching.language_models import tiny_model
from tests.patching.test_cnns import small_resnet

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def tokens():
    return torch.randint(11, (2, 6))


MODELS = {
    "patched resnet": lambda: (patched_copy(small_resnet("BasicBlock")), torch.randn(2, 3, 16, 16)),
    "patched llama": lambda: (Logits(patched_copy(tiny_model("llama"))), tokens()),
    "our gpt2": lambda: (GPT(GPTConfig(11, 8, 1, 16, 2)), tokens()),
    "our llama": lambda: (GPT(GPTConfig(11, 8, 1, 16, 2, style="llama")), tokens()),
    "our resnet": lambda: (ResNet((1, 1, 1, 1), bottleneck=False, num_classes=3, width=4), torch.randn(2, 3, 16, 16)),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_exported_model_gives_the_same(name):
    model, x = MODELS[name]()
    program = torch.onnx.export(model.eval(), (x,), input_names=["x"], verbose=False)
    (result,) = ReferenceEvaluator(program.model_proto).run(None, {"x": x.numpy()})
    assert_same(torch.from_numpy(result), model(x))
