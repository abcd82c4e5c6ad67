"""A sample of the sweep, with one architecture for each form."""

import pytest

pytest.importorskip("transformers")

from tests.patching import sweep
from tests.patching.architectures import OTHERS

pytestmark = pytest.mark.slow

CAUSAL = ("olmo2", "phi3", "phi", "gpt_neox", "granite", "glm4", "starcoder2", "stablelm", "mixtral", "gpt_oss")


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_causal_model_agrees_and_gets_our_attention_and_loss(kind, device):
    assert sweep.compare("CausalLM", kind, None, device).parts >= {"attention", "loss"}


@pytest.mark.parametrize("kind", OTHERS)
def test_an_encoder_or_a_multimodal_model_agrees_and_gets_our_norms(kind, device):
    assert "norm" in sweep.compare(OTHERS[kind], kind, None, device).parts
