"""A sample of `python -m tests.backend.sweep`."""

import pytest

from tests.backend.architectures import builders
from tests.backend.sweep import compare

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

SAMPLE = {
    "transformers/bert": "attention qkv norm mlp loss",
    "transformers/bloom": "attention norm",
    "transformers/gemma2": "attention rope qkv norm mlp",
    "transformers/gpt_neox": "attention rope norm mlp",
    "transformers/olmo2": "attention rope stacked norm mlp",
    "transformers/phi3": "attention norm mlp",
    "transformers/t5": "attention qkv stacked norm mlp",
    "timm/convnext_atto": "conv norm",
    "timm/swin_tiny_patch4_window7_224": "attention norm mlp",
    "torchvision/resnet18": "batch_norm",
    "torchvision/squeezenet1_1": "conv pool",
    "diffusers/UNet2DConditionModel": "attention qkv group_norm conv mlp",
}


@pytest.mark.parametrize("name", SAMPLE)
def test_it_agrees_with_eager_mode(name):
    pytest.importorskip(name.partition("/")[0])
    assert compare(builders()[name]).keys() >= set(SAMPLE[name].split())
