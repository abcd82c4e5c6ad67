"""What patch promises for any model."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fastops
from fastops.patching import PatchError, catalog
from tests.patching.comparison import (
    assert_same,
    assert_trains_alike,
    falls_back,
    ops_called,
    patched_copy,
    patched_names,
    runs_our_ops,
)
from tests.patching.layers import every_layer, inputs_for, make_layer


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Sequential(nn.Linear(8, 2), nn.Flatten(0)))


@every_layer
def test_every_layer_that_we_have_is_replaced_and_keeps_its_class(name):
    model, inputs = nn.ModuleList([make_layer(name)]), inputs_for(name)
    fastops.patch(model, strict=True)
    with falls_back():
        assert type(model[0]) is getattr(nn, name) and runs_our_ops(lambda: model[0](*inputs))
    fastops.unpatch(model)
    assert vars(model[0]).keys() == vars(make_layer(name)).keys() and not runs_our_ops(lambda: model[0](*inputs))


def test_it_changes_one_instance_and_keeps_what_is_in_it(device):
    model, x, seen = network(), torch.randn(3, 4, device=device), []
    stock, parameters = copy.deepcopy(model), list(model.parameters())
    model[0].register_forward_hook(lambda *_: seen.append("hook"))
    fastops.patch(model)
    assert type(model) is nn.Sequential and type(stock[0]) is type(nn.Linear(1, 1)) is nn.Linear
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_trains_alike(model.to(device), stock.to(device), lambda m: m(x).square().sum())
    assert seen == ["hook"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_on_its_own(clone):
    model = patched_copy(nn.ModuleList([nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))]))
    twin, images = clone(model), torch.randn(2, 1, 2, 2)
    with falls_back():
        assert "FastopsConvChain" in ops_called(lambda: twin[0](images))
    assert twin[0][1].num_batches_tracked == 1 and model[0][1].num_batches_tracked == 0
    fastops.unpatch(twin)
    assert patched_names(twin) == [] and patched_names(model) == ["0", "0.0", "0.1"]


@pytest.mark.parametrize("clone", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_a_shallow_copy_reads_its_own_attributes(clone):
    layer = patched_copy(nn.LeakyReLU(0.5))
    twin, x = clone(layer), -torch.ones(1)
    twin.negative_slope = 0.25
    assert (layer(x), twin(x)) == (-0.5, -0.25) and runs_our_ops(lambda: twin(x))


def test_a_model_that_the_first_release_patched_and_pickled_opens():
    model, images, expected = torch.load(Path(__file__).with_name("version1") / "model.pt", weights_only=False)
    assert_same(model(images), expected)
    fastops.unpatch(model)
    assert all(type(module).__module__.startswith("torch.") for module in model.modules())
    fastops.patch(model, strict=True)
    assert_same(model(images), expected)


def test_the_top_module_keeps_its_class_and_its_copy_uses_its_own_weights():
    model, x = patched_copy(nn.Linear(4, 4, bias=False)), torch.randn(4)
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.weight)
    assert type(model) is nn.Linear and "Fastops" in model(x).grad_fn.name()
    assert not twin(x).any() and model(x).any()
    fastops.unpatch(model)
    assert vars(model).keys() == vars(nn.Linear(1, 1)).keys()


def test_a_second_call_takes_up_what_is_new():
    model = network()
    first = fastops.patch(model, skip=["norm"])
    assert first.left == {"1": "norm is skipped"} and "1" not in patched_names(model)
    second = fastops.patch(model)
    assert second.replaced == {**first.replaced, "1": "norm"} and not second.left


@pytest.mark.parametrize("form", [lambda name: name, lambda name: iter([name])], ids=["string", "iterator"])
def test_skip_takes_a_name_or_any_iterable(form):
    assert fastops.patch(network(), skip=form("norm")).left == {"1": "norm is skipped"}


@pytest.mark.parametrize("family", ["conv", "pool", "dropout"])
def test_skip_leaves_one_family_and_replaces_the_others(family):
    model = nn.ModuleDict({"conv": nn.Conv2d(2, 2, 1), "pool": nn.MaxPool2d(2), "dropout": nn.Dropout()})
    report = fastops.patch(model, skip=[family])
    assert report.left == {family: f"{family} is skipped"}
    assert report.replaced == {name: name for name in model if name != family}


def test_our_own_layers_are_neither_reported_nor_undone():
    model = fastops.models.GPT(fastops.models.GPTConfig(8, 8, 1, 8, 1))
    report = fastops.patch(model, strict=True)
    fastops.unpatch(model)
    assert not report.replaced and not report.on_pytorch and type(model.head) is fastops.nn.LinearCrossEntropy


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Packed(torch.Tensor):
    pass


def awkward_layers():
    layers = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("fine", "integer", "packed", "wrapped")})
    layers["integer"].weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    layers["packed"].weight = nn.Parameter(torch.ones(2, 2).as_subclass(Packed))
    layers["wrapped"].forward = lambda x: x
    layers.update({"subclass": Doubled(2, 2), "unknown": nn.GRU(2, 2), "sparse": nn.Embedding(2, 2, sparse=True)})
    return layers


def test_the_report_says_what_was_left_and_why():
    model = awkward_layers()
    assert str(fastops.patch(model)).splitlines() == [
        "fastops.patch replaced 1 of 7 modules",
        "Replaced:",
        "    1 Linear (fine): linear",
        "Left:",
        "    1 Linear (integer): its weight is torch.int8",
        "    1 Linear (packed): its weight is a Packed, as in a quantised layer",
        "    1 Linear (wrapped): something else has replaced its forward",
        "    1 Doubled (subclass): it is a subclass of Linear, and only exact types match",
        "    1 GRU (unknown): there is no rule for it",
        "    1 Embedding (sparse): sparse=True is not supported",
    ]
    assert patched_names(model) == ["fine", "wrapped"]


def test_strict_raises_and_changes_nothing():
    model = awkward_layers()
    with pytest.raises(PatchError, match=r"(?s)strict is set.*GRU \(unknown\)"):
        fastops.patch(model, strict=True)
    assert patched_names(model) == ["wrapped"]


def test_unpatch_keeps_a_class_derived_since():
    model, x = patched_copy(network()), torch.randn(3, 4)
    nn.utils.parametrizations.weight_norm(model[3][0])
    with falls_back("its class has changed"):
        expected = model(x)
    fastops.unpatch(model)
    assert patched_names(model) == [] and nn.utils.parametrize.is_parametrized(model[3][0])
    assert_same(model(x), expected)


class Norm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(size))

    def forward(self, x):
        return nn.functional.layer_norm(x, self.gain.shape, self.gain)


def fast_norm(self, x):
    return fastops.functional.layer_norm(x, self.gain.shape, self.gain)


def test_a_rule_of_the_user_s(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})
    stock, x = nn.ModuleList([Norm(4), Norm(1)]), torch.randn(2, 4)
    fastops.patching.register(Norm, obstacle=lambda norm: "too small" if len(norm.gain) < 2 else None)(fast_norm)
    model = copy.deepcopy(stock)
    report = fastops.patch(model)
    assert (report.replaced, report.left) == ({"0": "custom"}, {"1": "too small"})
    assert isinstance(model[0], Norm) and "Fastops" in model[0](x).grad_fn.name()
    assert_same(model[0](x), stock[0](x))
    catalog._registered.clear()
    assert fastops.patch(model).replaced == {"0": "custom"}
    fastops.unpatch(model)
    assert patched_names(model) == []


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fastops.patch("gpt2"), TypeError, "patch: model is of type str"),
        (lambda: fastops.unpatch(None), TypeError, "unpatch: model is of type NoneType"),
        (lambda: fastops.patch(network(), skip=["norms"]), ValueError, "'norms'; expected one of 'linear'"),
        (lambda: fastops.patching.register(Norm(1)), TypeError, "a subclass of torch.nn.Module"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_no_optional_package_is_imported():
    code = (
        "import sys, torch, fastops; fastops.patch(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.GRU(1, 1)));"
        "assert not {'transformers', 'peft', 'accelerate', 'timm', 'torchvision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
