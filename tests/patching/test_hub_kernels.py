"""Later versions of transformers load a model with the Hub's kernels on, and apply them again in `train` and `eval`."""

import copy
import pickle
from types import MethodType

import pytest
import torch

import fastops
from tests.patching.comparison import assert_trains_alike, falls_back
from tests.patching.language_models import loss_on, padded_batch, tiny_model, transformers

kernels = pytest.importorskip("kernels")
pytestmark = pytest.mark.skipif(not transformers.utils.is_kernels_available(), reason="it wants another `kernels`")


class HubNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Repository:
    layer_name = "HubNorm"

    def load(self):
        return HubNorm


@pytest.mark.parametrize(
    "copied", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_change_of_mode_leaves_our_forwards(copied):
    stock, run = tiny_model("llama"), loss_on(padded_batch("cpu"))
    model = copy.deepcopy(stock).eval()
    model.set_use_kernels(True)
    before = set(vars(model))
    fastops.patch(model, strict=True)
    model = copied(model)
    with falls_back():
        assert_trains_alike(model.train(), stock, run)
        model.use_kernels = False
        assert_trains_alike(model, stock, run)
    fastops.unpatch(model)
    assert vars(model).keys() == before


def test_ours_takes_the_place_of_the_hub_s_forward_but_of_no_other():
    stock = tiny_model("llama")
    model = copy.deepcopy(stock)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    assert model.model.norm.forward.__func__ is HubNorm.forward
    for each in (model, stock):
        each.model.norm.forward = MethodType(lambda self, x: self.weight * x, each.model.norm)
    assert fastops.patch(model).left.keys() == {"model.norm"}
    with falls_back():
        assert_trains_alike(model, stock, loss_on(padded_batch("cpu")))
