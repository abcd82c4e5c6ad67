"""What the pickles of fastops 0.1 need of today's rules. test_patch.py opens a stored CNN.

A stored language model would also hold transformers' own internals, which change. So that is made here, of what the
release left in such a file.
"""

import pickle

import pytest

from tests.patching.comparison import assert_same
from tests.patching.language_models import every_family, loss_on, padded_batch, tiny_model

_FORWARDS = {
    "cnn": "_sequence _residual_block _torchvision_resnet",
    "huggingface.decoder": "decoder_layer self_attention",
    "huggingface.layers": "llama_norm gemma_norm gated_mlp gpt2_mlp scaled_embedding transposed_linear"
    " silu gelu gelu_tanh",
}


@pytest.mark.parametrize("home, name", [(home, name) for home, names in _FORWARDS.items() for name in names.split()])
def test_each_forward_that_they_name_is_found(home, name):
    assert callable(pickle.loads(f"cfastops.patching.{home}\n{name}\n.".encode()))


@every_family
@pytest.mark.parametrize("is_patched_again", [False, True])
def test_a_language_model_runs_and_gets_its_attention_back(family, is_patched_again):
    import fastops.patching.huggingface  # as loading the file does

    model, run = tiny_model(family), loss_on(padded_batch("cpu"))
    expected, backbone = run(model), model.base_model
    vars(backbone).update(_fastops_stock=type(backbone), _fastops_former_attention="eager")
    model.config._attn_implementation = "fastops"
    if is_patched_again:
        fastops.patch(model)
    assert_same(run(model), expected)
    fastops.unpatch(model)
    assert model.config._attn_implementation == "eager"
    assert not [name for name in vars(backbone) if "fastops" in name]
